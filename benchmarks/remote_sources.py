"""Inputs that are not plain local files: many small objects behind a slow server, and one large tar."""

import asyncio
import io
import os
import random
import tarfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import orjson

from benchmarks.measure import ANSWER, Bench, Invalid, timed, watched
from benchmarks.races import Skipped
from benchmarks.results import MB, Figure, Result

LATENCY = 0.02
BODY = b"a line of a small object\n" * 40
JOB = """
from mrtree import Job, reducers

job = Job(lambda file: [("lines", file.text.count("\\n"))], reducers.sum)
"""


class SlowBucket:
    """Just enough of S3 to list and get equal objects, so that the server takes little of the machine."""

    def __init__(self, objects: int) -> None:
        self.objects, self.downloads = objects, 0

    @contextmanager
    def serving(self) -> Iterator[int]:
        """Serve on 127.0.0.1, and give the port."""
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024))
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            loop.call_soon_threadsafe(server.close)
            loop.call_soon_threadsafe(loop.stop)
            thread.join()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while request := await reader.readuntil(b"\r\n\r\n"):
                query = parse_qs(urlsplit(request.split()[1].decode()).query)
                self.downloads += not query
                body = self._page(int(query.get("continuation-token", ["0"])[0])) if query else BODY
                await asyncio.sleep(LATENCY)
                writer.write(
                    b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: %d\r\n\r\n%b' % (len(body), body)
                )
        writer.close()

    def _page(self, start: int) -> bytes:
        stop = min(start + 1000, self.objects)
        entry = b'<Contents><Key>in/%07d.txt</Key><ETag>"1"</ETag><Size>%d</Size></Contents>'
        more = b"<IsTruncated>true</IsTruncated><NextContinuationToken>%d</NextContinuationToken>" % stop
        entries = b"".join(entry % (number, len(BODY)) for number in range(start, stop))
        return b"<ListBucketResult>%b%b</ListBucketResult>" % (entries, more * (stop < self.objects))


def _require_lines(folder: Path, lines: int) -> None:
    if (found := orjson.loads((folder / ANSWER).read_bytes())["value"]) != lines:
        raise Invalid(f"{found:,} lines were counted, not {lines:,}")


def small_objects(bench: Bench) -> Result:
    if not find_spec("s3fs"):
        raise Skipped("needs s3fs")
    bucket = SlowBucket(bench.data.scaled(10_000))
    with bucket.serving() as port, bench.scratch() as folder:
        (folder / "job.py").write_text(JOB)
        variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "none",
            "AWS_SECRET_ACCESS_KEY": "none",
            "AWS_CONFIG_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        unset = [f"-u{name}" for name in os.environ if name.startswith("AWS_")]
        command = [
            "env",
            *unset,
            *map("=".join, variables.items()),
            *bench.mrtree("job.py", "s3://bucket/in/"),
        ]
        first = timed(command, folder)
        _require_lines(folder, bucket.objects * BODY.count(b"\n"))
        downloads = bucket.downloads
        again = timed(command, folder)
    one_at_a_time = bucket.objects * LATENCY / bench.workers
    figures = [
        Figure("time", first, "s"),
        Figure("time / one request at a time in each worker", first / one_at_a_time, "x", 1),
        Figure("downloads", downloads, ""),
        Figure("time of a rerun", again, "s"),
        Figure("downloads of a rerun", bucket.downloads - downloads, "", 0),
    ]
    return Result(f"{bucket.objects:,} small objects with 20 ms of latency", figures=figures)


def _write_tar(path: Path, members: int) -> int:
    """Write a compressed tar of text files of 50 KB, and return the number of lines in them."""
    from isal import igzip

    chance = random.Random(0)
    text = b"".join(
        b"%d GET /page/%d\n" % (chance.getrandbits(30), chance.getrandbits(8)) for _ in range(100_000)
    )
    lines = 0
    with igzip.open(path, "wb", compresslevel=1) as file, tarfile.open(fileobj=file, mode="w") as archive:
        for number in range(members):
            start = chance.randrange(len(text) - 50_000)
            data = text[start : start + 50_000]
            entry = tarfile.TarInfo(f"{number // 1000:03}/{number:06}.log")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
            lines += data.count(b"\n")
    return lines


def large_tar(bench: Bench) -> Result:
    if not find_spec("isal"):
        raise Skipped("needs isal")
    members = bench.data.scaled(40_000)
    with bench.scratch() as folder:
        (folder / "job.py").write_text(JOB)
        lines = _write_tar(folder / "logs.tar.gz", members)
        command = bench.mrtree("job.py", "logs.tar.gz", "--members")
        trace = watched(command, folder)
        _require_lines(folder, lines)
        again = timed(command, folder)
    figures = [
        Figure("time", trace.seconds, "s"),
        Figure("memory", trace.memory / MB, "MB", 500),
        Figure("time of a rerun", again, "s"),
    ]
    return Result(
        f"a .tar.gz of {members:,} members, {members * 50_000 / 1e9:.1f} GB in all", figures=figures
    )


WORKLOADS = {"small-objects": small_objects, "large-tar": large_tar}
