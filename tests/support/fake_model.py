"""An OpenAI-compatible server on 127.0.0.1 that records its calls, and misbehaves on demand.

Documents carry marks such as `m17`. By default every text in an answer lists the marks of its prompt, as
ranges (`m0-16 m18`), so a final answer shows exactly which documents reached it.
"""

import json
import re
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

_MARK = re.compile(r"\bm(\d+)(?:-(\d+))?\b")


def marks(text):
    return {at for low, high in _MARK.findall(text) for at in range(int(low), int(high or low) + 1)}


def ranges(numbers):
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0]))
    return " ".join(f"m{run[0]}-{run[-1]}" if run[1:] else f"m{run[0]}" for run in runs)


@dataclass
class Error:
    status: int
    message: str = "no"
    headers: dict = field(default_factory=dict)
    fields: dict = field(default_factory=dict)
    body: object = None  # in place of OpenAI's usual form


@dataclass
class Choice:
    """A reply exactly as given."""

    message: dict
    finish_reason: str = "stop"


def calling(name, /, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return Choice({"tool_calls": [{"id": "1", "type": "function", "function": function}]}, "tool_calls")


@dataclass
class Call:
    path: str
    body: dict
    headers: dict
    began: float
    ended: float | None = None
    status: int | None = None
    tokens: int = 0  # as billed

    @property
    def prompt(self):
        return self.body["messages"][:2][-1]["content"]

    @property
    def system(self):
        return self.body["messages"][0]["content"]

    @property
    def text(self):
        return "\n".join(message["content"] or "" for message in self.body["messages"])

    @property
    def document(self):
        """The text that `summarize` or `extract` put in the prompt."""
        match = re.search(r"<document.*?>\n(.*)\n</document>", self.prompt, re.DOTALL)
        return match[1] if match else ""

    @property
    def marks(self):
        return marks(self.prompt)

    @property
    def schema(self):
        if wanted := self.body.get("response_format"):
            return wanted["json_schema"]["schema"]
        functions = (tool["function"] for tool in self.body.get("tools", ()))
        return next((each["parameters"] for each in functions if each["name"] == "send_output"), None)

    @property
    def fields(self):
        return list(self.schema["properties"]) if self.schema else []

    def usual(self, schema=None):
        """The default answer."""
        match schema or self.schema:
            case {"type": [kind, *_], **rest}:
                return self.usual({"type": kind, **rest})
            case {"anyOf": [kind, *_]}:
                return self.usual(kind)
            case {"format": "date"}:
                return "2025-03-10"
            case {"type": "object", "properties": fields}:
                quote = " ".join(self.document.split()[:3])
                return {
                    name: quote if name.endswith("_quote") else self.usual(it) for name, it in fields.items()
                }
            case {"type": "array", "items": kind}:
                return [self.usual(kind)]
            case {"enum": values}:
                return values[0]
            case {"type": "boolean"}:
                return "should_refine" not in self.fields
            case {"type": "integer" | "number"}:
                return len(self.marks)
        return ranges(self.marks) or f"answer {zlib.crc32(self.prompt.encode()):x}"


def bag_of_words(text):
    vector = [0.0] * 64
    for word in re.findall(r"[a-z]{3,}", text.lower()):
        vector[zlib.crc32(word.encode()) % 64] += 1
    return vector


class FakeModel(ThreadingHTTPServer):
    """`reply(call)` gives an answer (a text, or fields to change), an `Error`, a `Choice`, or None."""

    request_queue_size = 1024

    def __init__(self, reply=lambda call: None, delay=0.0, window=None, tells_window=False, slots=1024):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply = reply
        self.embed = lambda call: None
        self.delay = delay
        self.window = window  # in tokens of `bytes_per_token`
        self.bytes_per_token = 4
        self.tells_window = tells_window
        self.cuts_to = None  # the tokens kept of a prompt over the window, which is then no error
        self.pages = {}  # what other paths answer: JSON, an `Error`, or a function that gives one
        self.slots = threading.Semaphore(slots)
        self.calls = []
        self.embeddings = []
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    @property
    def paid(self):
        return [call for call in self.calls if call.status == 200]

    def taken(self):
        """The calls that were paid for since this was last asked."""
        paid, self.calls = self.paid, []
        return paid

    def handle_error(self, request, address):
        with suppress(ConnectionError):  # a client that was killed, or that timed out
            raise

    def chat(self, call):
        size = len(call.text.encode()) // self.bytes_per_token
        if self.window and size > self.window and self.cuts_to:
            size, last = self.cuts_to, call.body["messages"][-1]
            last["content"] = last["content"][-size * self.bytes_per_token :]
        elif self.window and size > self.window:
            told = f"This model's maximum context length is {self.window} tokens. However, your messages"
            return Error(400, f"{told} resulted in {size} tokens.", {}, {"code": "context_length_exceeded"})
        reply = self.reply(call)
        with self.slots:
            time.sleep(self.delay)
        if isinstance(reply, Error):
            return reply
        if not isinstance(reply, Choice):
            answer = call.usual() | (reply or {}) if call.schema else reply or call.usual()
            if call.schema and "tools" in call.body:
                reply = calling("send_output", **answer)
            else:
                reply = Choice({"content": json.dumps(answer) if call.schema else answer})
        message = {"role": "assistant", "content": None, **reply.message}
        written = len(json.dumps(reply.message)) // self.bytes_per_token
        call.tokens = size + written
        return {
            "id": "1",
            "object": "chat.completion",
            "created": 0,
            "model": call.body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": reply.finish_reason}],
            "usage": {"prompt_tokens": size, "completion_tokens": written, "total_tokens": size + written},
        }

    def vectors(self, call):
        data = [{"index": at, "embedding": bag_of_words(text)} for at, text in enumerate(call.body["input"])]
        return self.embed(call) or {"data": data, "usage": {"total_tokens": len(data)}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        meta = {"n_ctx": self.server.window} if self.server.tells_window else {}
        page = self.server.pages.get(self.path, {"data": [{"id": "fake", "meta": meta}]})
        self._send(page() if callable(page) else page)

    def do_POST(self):
        server, length = self.server, int(self.headers["Content-Length"])
        if len(data := self.rfile.read(length)) < length:
            raise ConnectionError
        if self.path in server.pages:
            return self.do_GET()
        headers = {name.lower(): value for name, value in self.headers.items()}
        call = Call(self.path, json.loads(data), headers, time.monotonic())
        is_chat = "messages" in call.body
        with server.lock:
            (server.calls if is_chat else server.embeddings).append(call)
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        reply = server.chat(call) if is_chat else server.vectors(call)
        with server.lock:
            server.in_flight -= 1
        call.ended, call.status = time.monotonic(), getattr(reply, "status", 200)
        return self._send(reply)

    def _send(self, reply):
        status, headers = getattr(reply, "status", 200), getattr(reply, "headers", {})
        if isinstance(reply, Error):
            reply = reply.body or {"error": {"message": reply.message, **reply.fields}}
        data = json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            **headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)
