"""Models that run inside this process: a GGUF under llama.cpp, and ONNX embeddings."""

import os
import secrets
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from mrtree.llm.client.refusals import Unusable
from mrtree.llm.client.routes import LOCAL_EMBEDDINGS

_MINILM = "Xenova/all-MiniLM-L6-v2"
_EMBEDDED_TOKENS = 256  # what MiniLM was trained on
_BATCH = 32

_servers: list[Any] = []  # a server stops when it is collected
_lock = threading.Lock()


def serve(path: str) -> tuple[str, str]:
    """Start llama.cpp's server on a free port of 127.0.0.1. Returns its address and its key."""
    import xllamacpp

    key = secrets.token_hex(16)  # keeps the machine's other users out
    params = xllamacpp.CommonParams()
    params.model.path, params.hostnames, params.port, params.api_keys = path, ["127.0.0.1"], 0, [key]
    params.n_parallel, params.verbosity = 1, 1
    try:
        _servers.append(xllamacpp.Server(params))
    except Exception as error:
        raise Unusable(f"cannot load {path}: {error}") from None
    return f"{_servers[-1].listening_address}/v1", key


def embed(model: str, texts: Sequence[str]) -> list[list[float]]:
    """The mean of the model's first output over each text's tokens."""
    import numpy

    vectors = []
    with _lock:
        tokenizer, runner = _encoder(model)
        for start in range(0, len(texts), _BATCH):
            encoded = tokenizer.encode_batch(list(texts[start : start + _BATCH]))
            mask = numpy.array([text.attention_mask for text in encoded], numpy.int64)
            ids = numpy.array([text.ids for text in encoded], numpy.int64)
            arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)}
            states = runner.run(None, {wanted.name: arrays[wanted.name] for wanted in runner.get_inputs()})[0]
            vectors += ((states * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)).tolist()
    return vectors


@cache
def _encoder(model: str) -> tuple[Any, Any]:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        if model == LOCAL_EMBEDDINGS:
            weights, words = (
                hf_hub_download(_MINILM, name) for name in ("onnx/model.onnx", "tokenizer.json")
            )
        else:
            weights, words = model, os.path.join(os.path.dirname(model), "tokenizer.json")
        tokenizer = Tokenizer.from_file(words)
        runner = onnxruntime.InferenceSession(weights, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise Unusable(f"cannot load the embedding model {model}: {error}") from None
    tokenizer.enable_truncation(_EMBEDDED_TOKENS)
    tokenizer.enable_padding()
    return tokenizer, runner
