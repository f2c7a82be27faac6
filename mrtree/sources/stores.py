"""Clients of object stores: one for S3, and one for any other file system that fsspec knows.

S3 has its own because its API lists in pages and gives an ETag with every read, so one request both reads
an object and proves its version. Elsewhere that takes a second request.
"""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from xxhash import xxh3_128_digest

from mrtree.errors import CallError, MrtreeError, UsageError
from mrtree.sources import stamps, urls
from mrtree.sources.stamps import CHANGED, OBJECT, Stamp
from mrtree.text import printable, shorten

IN_FLIGHT = 32  # requests at once, in each process

_TRIES = 5
_LARGEST_WITHOUT_RANGES = 64 << 20
# What fsspec's file systems call an object's version, from the most exact to the least.
_VERSIONS = ("ETag", "etag", "generation", "md5Hash", "Content-MD5", "Digest", "blob_id", "sha")
_TIMES = ("mtime", "created", "Last-Modified", "LastModified", "last_modified", "updated", "modify")


class NotFound(CallError):
    """There is no object at a URL."""

    def __init__(self, message: str = "no such object") -> None:
        super().__init__(message)


class Store(Protocol):
    """One bucket or server. A fault of one object is a `CallError`, and any other is a `MrtreeError`."""

    def list(self, prefix: str) -> Iterator[dict[str, Stamp]]:
        """Yield the objects whose URLs start with `prefix`, sorted, a page at a time."""

    def stat(self, url: str) -> Stamp: ...

    def read(self, url: str, stamp: Stamp, start: int, stop: int) -> bytes:
        """Return a range of the stamped version of an object. The range is not empty."""

    def upload(self, path: str, url: str) -> None:
        """Copy a local file to `url`, where it appears whole or not at all."""

    def remove(self, url: str) -> None: ...

    def check_writable(self, url: str) -> None:
        """Raise if it is already clear that nothing can be uploaded to `url`."""


def connect(url: str) -> Store:
    """Make the client for a URL's bucket or server."""
    urls.check(url)
    scheme = url.partition("://")[0].lower()
    if scheme in ("s3", "s3a"):
        return S3(url)
    return FileSystem(url)


def _require(module: str, url: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MrtreeError(f"{printable(url)} needs the s3 extra: pip install 'mrtree[s3]'") from None


def _stamp(size: int, version: str) -> Stamp:
    return stamps.from_digest(size, xxh3_128_digest(version.strip('"').encode()), OBJECT)


def _pause(attempt: int) -> None:
    time.sleep(0.1 * 2**attempt)


def _describe(error: BaseException) -> str:
    return shorten(printable(str(error) or type(error).__name__), 300)


class S3:
    """The `Store` of one S3 bucket. s3fs and botocore find the credentials, and retry throttled requests."""

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        self._bucket = rest.partition("/")[0]
        self._root = f"{scheme}://{self._bucket}/"
        s3fs = _require("s3fs", url)
        from fsspec.config import conf

        config = {
            "max_pool_connections": IN_FLIGHT + 8,
            "user_agent": "mrtree",  # botocore would build its own twice for each request, which is slow
            **conf.get("s3", {}).get("config_kwargs", {}),  # the user's, which these would otherwise replace
        }
        # fsspec shares one client among equal arguments. `max_paths` has no effect without the cache of
        # listings, and is here so that a process whose AWS variables change gets a new client.
        variables = tuple(sorted(pair for pair in os.environ.items() if pair[0].startswith("AWS_")))
        self._fs = s3fs.S3FileSystem(
            config_kwargs=config, use_listings_cache=False, max_paths=hash(variables)
        )

    def list(self, prefix: str) -> Iterator[dict[str, Stamp]]:
        more: dict[str, str] = {}
        while True:
            try:
                page = self._call("list_objects_v2", Prefix=self._key(prefix), **more)
            except CallError as error:
                raise MrtreeError(f"cannot list {printable(prefix)}: {error}") from None
            yield {self._root + it["Key"]: _stamp(it["Size"], it["ETag"]) for it in page.get("Contents", ())}
            if not page.get("IsTruncated"):
                return
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def stat(self, url: str) -> Stamp:
        if not self._key(url):
            raise NotFound
        try:
            reply = self._call("head_object", Key=self._key(url))
        except CallError:
            # The reply to HEAD has no body, so only a GET tells a missing key from a missing bucket,
            # or a forbidden object from wrong credentials.
            self._get(url, Range="bytes=0-0")
            reply = self._call("head_object", Key=self._key(url))
        return _stamp(reply["ContentLength"], reply["ETag"])

    def read(self, url: str, stamp: Stamp, start: int, stop: int) -> bytes:
        part = {} if (start, stop) == (0, stamp[0]) else {"Range": f"bytes={start}-{stop - 1}"}
        try:
            return self._get(url, stamp, **part)
        except NotFound:
            raise CallError("deleted during the run") from None

    def upload(self, path: str, url: str) -> None:
        with self._translated():
            # s3fs would hold ten parts of 50 MB in memory.
            self._fs.put_file(
                path, f"{self._bucket}/{self._key(url)}", chunksize=_part_size(path), max_concurrency=4
            )

    def remove(self, url: str) -> None:
        self._call("delete_object", Key=self._key(url))

    def check_writable(self, url: str) -> None:
        with suppress(CallError):  # a role may be allowed to write what it may not read
            self.stat(url)

    def _key(self, url: str) -> str:
        return url[len(self._root) :]

    def _call(self, method: str, **parameters: Any) -> Any:
        with self._translated():
            return self._fs.call_s3(method, Bucket=self._bucket, **self._fs.req_kw, **parameters)

    def _get(self, url: str, stamp: Stamp | None = None, **parameters: str) -> bytes:
        """Return the body of a GET, asking again if the connection drops while it is being received."""
        from fsspec.asyn import sync

        for attempt in range(_TRIES):
            reply = self._call("get_object", Key=self._key(url), **parameters)
            try:
                data: bytes = sync(self._fs.loop, _receive, reply, stamp)
                return data
            except CallError:
                raise
            except Exception as error:
                failure = error
                _pause(attempt)
        raise MrtreeError(f"the connection broke {_TRIES} times on {printable(url)}: {_describe(failure)}")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        """Turn an error of s3fs or botocore into a fault of one object, or of the whole bucket."""
        try:
            yield
        except Exception as error:
            raise self._translate(error) from None

    def _translate(self, error: Exception) -> Exception:
        from botocore import exceptions

        # s3fs turns the server's errors into OSError, with the original as the cause.
        original = error if isinstance(error, exceptions.ClientError) else error.__cause__
        reply = original.response.get("Error", {}) if isinstance(original, exceptions.ClientError) else {}
        code, bucket = reply.get("Code"), printable(self._root[:-1])
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return MrtreeError(
                f"no credentials for {bucket}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                "AWS_PROFILE. For a public bucket, set FSSPEC_S3='{\"anon\": true}'"
            )
        if code in ("NoSuchKey", "404"):
            return NotFound()
        if code in ("AccessDenied", "403"):
            return CallError("access denied")
        if code == "InvalidRange":
            return CallError(CHANGED)
        if code == "InvalidObjectState":
            return CallError("is in archival storage, and must be restored before it can be read")
        if code == "NoSuchBucket":
            return MrtreeError(f"the bucket {bucket} does not exist")
        if code in ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"):
            return MrtreeError(f"the credentials for {bucket} were refused: {_describe(error)} ({code})")
        return MrtreeError(f"cannot use {bucket}: {_describe(error)}" + (f" ({code})" if code else ""))


async def _receive(reply: Mapping[str, Any], stamp: Stamp | None) -> bytes:
    """Return the body of a GET's reply, unless it is of another version than the stamped one."""
    try:
        size = (
            int(reply["ContentRange"].rpartition("/")[2])
            if "ContentRange" in reply
            else reply["ContentLength"]
        )
        if stamp and _stamp(size, reply["ETag"]) != stamp:
            raise CallError(CHANGED)
        data: bytes = await reply["Body"].read()
        return data
    finally:
        reply["Body"].close()


def _part_size(path: str) -> int:
    """Return the size of the parts of an upload. S3 takes at most 10,000 parts."""
    return max(16 << 20, os.path.getsize(path) // 9000)


class FileSystem:
    """The `Store` of any other fsspec file system, such as `gs://`, `az://`, `sftp://` or `https://`."""

    def __init__(self, url: str) -> None:
        fsspec = _require("fsspec", url)
        self._root = "/".join(url.split("/")[:3])
        try:
            self._fs = fsspec.url_to_fs(url, use_listings_cache=False)[0]
        except (ImportError, ValueError) as error:  # the message names the package to install
            raise UsageError(f"cannot use {printable(url)}: {_describe(error)}") from None
        except Exception as error:
            raise MrtreeError(f"cannot use {printable(self._root)}: {_describe(error)}") from None

    def list(self, prefix: str) -> Iterator[dict[str, Stamp]]:
        folder = prefix[: prefix.rfind("/") + 1]
        if urls.is_http(prefix):  # a web server has no listing
            return
        try:
            found = self._call("find", folder, detail=True)
            skip = len(self._call("info", folder)["name"].rstrip("/")) + 1
            by_url = {folder + path[skip:]: info for path, info in sorted(found.items()) if path[skip:]}
            yield {url: self._stamp(info) for url, info in by_url.items() if url.startswith(prefix)}
        except NotFound:
            return
        except CallError as error:
            raise MrtreeError(f"cannot list {printable(prefix)}: {error}") from None

    def stat(self, url: str) -> Stamp:
        info = self._call("info", url)
        if info["type"] == "directory":
            raise NotFound("is a folder")
        return self._stamp(info)

    def read(self, url: str, stamp: Stamp, start: int, stop: int) -> bytes:
        whole = (start, stop) == (0, stamp[0])
        data: bytes = self._call("cat_file", url, **({} if whole else {"start": start, "end": stop}))
        if self.stat(url) != stamp:
            raise CallError(CHANGED)
        if len(data) == stamp[0] and not whole:
            if stamp[0] > _LARGEST_WITHOUT_RANGES:
                raise CallError(
                    "it is over 64 MiB, and its server cannot send a part of it; download it first"
                )
            return data[start:stop]
        if len(data) != stop - start:
            raise CallError(CHANGED)
        return data

    def upload(self, path: str, url: str) -> None:
        # Not every file system hides an unfinished file, so it gets its name only when it is whole.
        folder, _, name = url.rpartition("/")
        unfinished = f"{folder}/.{name}.{os.urandom(4).hex()}.tmp"
        try:
            self._call("makedirs", folder, exist_ok=True)
            self._call("put_file", path, unfinished)
            self._call("mv", unfinished, url)
        except BaseException:
            with suppress(Exception):
                self._fs.rm_file(unfinished)
            raise

    def remove(self, url: str) -> None:
        with suppress(NotFound):
            self._call("rm_file", url)

    def check_writable(self, url: str) -> None:
        if urls.is_http(url):
            raise UsageError(f"cannot write to {printable(url)}: a web address can only be read")
        with suppress(CallError):
            self._call("info", url)

    def _stamp(self, info: Mapping[str, Any]) -> Stamp:
        version = next((str(info[key]) for key in _VERSIONS if info.get(key)), None)
        version = version or " ".join(str(info[key]) for key in _TIMES if info.get(key))
        if not version or info.get("size") is None:
            raise CallError(
                "its server gives no size, or neither an ETag nor a time, so a change would go unseen"
            )
        return _stamp(int(info["size"]), version)

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call the file system, again if the connection fails or the server is busy."""
        for attempt in range(_TRIES):
            try:
                return getattr(self._fs, method)(*arguments, **options)
            except Exception as error:
                # The HTTP file system reports every failure as FileNotFoundError, with the real one as cause.
                failure = (
                    error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
                )
                status = getattr(failure, "status", None) or getattr(failure, "code", None)
                if isinstance(failure, FileNotFoundError | NotADirectoryError) or status in (404, 410):
                    raise NotFound from None
                if isinstance(failure, PermissionError) or status == 403:
                    raise CallError("access denied") from None
                if status == 401 or isinstance(failure, NotImplementedError | ValueError):
                    break
                _pause(attempt)
        raise MrtreeError(f"cannot use {printable(self._root)}: {_describe(failure)}")
