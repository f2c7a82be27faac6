import pytest


@pytest.fixture
def calls(tmp_path):
    """A function that returns the lines which the job has added to the file `calls`, and clears it."""

    def take():
        path = tmp_path / "calls"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return sorted(lines)

    return take
