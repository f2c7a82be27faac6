import pytest
from support.cluster import Cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("cluster"), workers=2)
    yield started
    started.close()


@pytest.fixture(params=["local", "dask"])
def engine(request):
    """The options that choose it, with two workers."""
    return ("-j", 2) if request.param == "local" else request.getfixturevalue("cluster").options
