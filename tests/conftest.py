import pytest
from hypothesis import HealthCheck, settings
from support.cli import Mrtree

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def mr(tmp_path):
    command = Mrtree(tmp_path)
    yield command
    command.close()


@pytest.fixture
def save(tmp_path):
    def save(name, content=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
