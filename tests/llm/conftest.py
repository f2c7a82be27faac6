import os

import pytest
from support.fake_model import FakeModel


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """A scratch folder and store, and a fake server as the only one that the environment knows."""
    environment = dict(os.environ)
    for name in environment:
        if name.endswith(("_API_KEY", "_API_BASE", "_ENDPOINT")) and not name.startswith("HF_"):
            del os.environ[name]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mrtree.llm.client.server.FIRST_WAIT", 0.001)
    with FakeModel() as server:
        os.environ.update(OPENAI_BASE_URL=server.url, MRTREE_STATE_DIR=str(tmp_path / ".state"))
        yield server
    os.environ.clear()
    os.environ.update(environment)
