"""Other providers' prefixes, with litellm pointed at the fake server."""

import pytest
from support.fake_model import Error
from support.model_jobs import documents, inline, reduce, run

from mrtree.llm import extras

pytestmark = pytest.mark.skipif(not extras.has("litellm"), reason="needs the litellm extra")


@pytest.mark.slow
def test_a_provider_needs_its_key_and_its_errors_are_understood(model, monkeypatch):
    done = run(documents(100), reduce(model="deepseek/deepseek-chat"), default_lm_api_base=model.url)
    assert done.code == 1 and "DEEPSEEK_API_KEY" in done.err and not model.calls
    monkeypatch.setenv("DEEPSEEK_API_KEY", "sk-very-secret")
    model.reply = lambda call: Error(401, "bad key sk-very-secret")
    done = inline()
    assert (
        done.code == 1 and "answered 401" in done.err and "sk-very" not in done.err and len(model.calls) == 1
    )
    model.window, model.reply = 2000, lambda call: Error(503) if len(model.calls) == 5 else None
    assert inline().row["summary"] == "m0-99"
    assert {call.body["model"] for call in model.calls} == {"deepseek-chat"}
