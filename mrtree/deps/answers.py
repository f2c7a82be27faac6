"""The keys of what model jobs store with `context.keep`, which adds the cache generation to each.

A `request` is the hash of all that is sent: the model, its settings, the messages and the schema. A `server`
is the address that it is sent to. Timeouts, names and API keys are in no key, so changing them costs no call.
"""

from mrtree.deps.hashing import cache_key

# Holds the --api-base (or nothing) of the last run that release 0.1 made in this store. It is absent from
# a store that has no answers of that release.
FORMAT_1_API_BASE = cache_key("the --api-base of release 0.1")
# Holds b"1" if the model refused a document in the last report, which the next run then tries again.
REPORT_HAS_REFUSALS = cache_key("the report has refusals")


def answer_key(server: str, request: bytes) -> bytes:
    """Return the key of an answer, an agent's turn or an embedding."""
    return cache_key("answer", server, request)


def format_1_answer_key(request: bytes) -> bytes:
    """Return the key that release 0.1 used, which leaves out the server."""
    return request


def format_1_server_key(model: bytes) -> bytes:
    """Return the key that records which server gave a model's format-1 answers."""
    return cache_key("format-1 server", model)


def window_key(server: str, model: str) -> bytes:
    """Return the key of the context window that a server last stated for a model."""
    return cache_key("window", server, model)


def reader_key(command: str, dependencies: list[bytes], content: bytes) -> bytes:
    """Return the key of the text that a --reader command gave for a document."""
    return cache_key("reader", command, dependencies, content)
