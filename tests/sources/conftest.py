import itertools
import os

import pytest
from support.s3 import Server

from mrtree.formats import manifests
from mrtree.options import Options
from mrtree.sources import inputs
from mrtree.sources.file import file_of
from mrtree.sources.listing import InputListing
from mrtree.sources.source import unpack
from mrtree.sources.stamps import Stamps

_buckets = itertools.count()


@pytest.fixture(scope="session")
def s3():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    server = Server()
    yield server
    server.close()


@pytest.fixture
def bucket(s3, monkeypatch):
    """The URL of an empty bucket. Ask for it before `mr`, which copies the environment."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    return s3.new_bucket(f"bucket-{next(_buckets)}")


@pytest.fixture
def sources(tmp_path):
    opened = inputs.Sources(str(tmp_path / ".scratch"), str(tmp_path / ".indexes"))
    yield opened
    opened.close()


@pytest.fixture
def listed(tmp_path, monkeypatch, sources):
    """A function that lists inputs as a job would, and returns by name each one's `File` or its error."""
    monkeypatch.chdir(tmp_path)

    def list_files(*arguments, never=(), **options):
        listing = InputListing(
            arguments,
            Options.parse(options),
            values=False,
            never=never,
            spool=".spool",
            read_rows=manifests.rows,
        )
        found = {}
        for names, _, packed, errors in listing.pages(sources):
            stamps = inputs.stat(names, None, sources) if packed is None else Stamps(packed, errors)
            for name, stamp in zip(names, unpack(stamps), strict=True):
                assert name not in found
                found[name] = (
                    stamp
                    if isinstance(stamp, str)
                    else file_of(inputs.Input(name, name, stamp, sources), None)
                )
        return found

    return list_files
