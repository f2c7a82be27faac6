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
