"""Retrievers: full text by SQLite's FTS5, embeddings by exact search, and both by reciprocal rank fusion.

Each worker builds an index in memory on its first query, from the rows as they are, so none is stale.
The embeddings come from the memo.
"""

from __future__ import annotations

import re
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from mrtree.errors import CallError, MrtreeError
from mrtree.llm.client.session import Session, sendable
from mrtree.llm.pipeline import config
from mrtree.llm.places import Place
from mrtree.llm.steps import Row
from mrtree.llm.templates import Template
from mrtree.llm.vectors import Vectors

NO_HITS = "No extra context available."

_HIT = 1000  # characters
_EMBEDDED = 8000
_MOST_WORDS = 500  # of a query
_FUSION = 60  # the usual constant of reciprocal rank fusion

_Search = Callable[[str, int], list[int]]


class Retriever:
    def __init__(
        self, settings: config.Retriever, place: Place, session: Session, rows: Callable[[], Sequence[Row]]
    ) -> None:
        indexed = {"fts", "embedding"} if "hybrid" in settings.index_types else set(settings.index_types)
        query = settings.query or config.Query()
        kinds = [kind for kind in ("fts", "embedding") if query.mode in (None, "hybrid", kind)]
        if query.mode and not indexed.issuperset(kinds):
            raise (place / "query" / "mode").mistake(
                f"{query.mode} needs index_types to have {' and '.join(kinds)}"
            )
        self._kinds = [kind for kind in kinds if kind in indexed]
        self._sources = {"fts": settings.fts, "embedding": settings.embedding}
        self._top = query.top_k
        self._place = place
        self._session = session
        self._rows = rows
        self.phrases = {kind: self._template(kind, "index_phrase", ["input"]) for kind in self._kinds}
        model = settings.embedding.model if settings.embedding else None
        self._models = session.embedders(model) if "embedding" in self._kinds else []
        self._lock = threading.Lock()
        self._built: tuple[list[str], dict[str, _Search]] | None = None

    def _template(self, kind: str, key: str, variables: Sequence[str]) -> Template:
        for section in kind, "fts":  # embeddings take the full-text phrases if they have none
            if source := getattr(self._sources[section], key, None):
                return Template(source, self._place / section / key, may_use=variables)
        raise (self._place / kind).mistake(f"{key} is missing")

    def queries(self, variables: Sequence[str]) -> dict[str, Template]:
        """For an operation that has these variables."""
        return {kind: self._template(kind, "query_phrase", variables) for kind in self._kinds}

    def context(self, queries: dict[str, Template], **variables: Any) -> str:
        with self._lock:
            self._built = self._built or self._build()
        texts, searches = self._built
        scores: dict[int, float] = defaultdict(float)
        deep = self._top * (4 if len(queries) > 1 else 1)
        for kind, query in queries.items():
            for rank, at in enumerate(searches[kind](query.render(**variables), deep), 1):
                scores[at] += 1 / (_FUSION + rank)
        best = sorted(scores, key=lambda at: (-scores[at], at))[: self._top]
        return "\n".join(f"- [{rank}] {texts[at][:_HIT]}" for rank, at in enumerate(best, 1)) or NO_HITS

    def _build(self) -> tuple[list[str], dict[str, _Search]]:
        try:
            rows = self._rows()
            phrases = {
                kind: [phrase.render(input=row.data) for row in rows] for kind, phrase in self.phrases.items()
            }
            searches = {
                kind: _full_text(texts) if kind == "fts" else self._nearest(texts)
                for kind, texts in phrases.items()
            }
        except CallError as error:  # no fault of the row that happened to ask first
            raise MrtreeError(self._place.says(f"cannot be indexed: {error}")) from None
        return phrases[self._kinds[0]], searches

    def _nearest(self, texts: list[str]) -> _Search:
        label = f"{self._place.owner}, embeddings"
        model, vectors = self._session.embed(label, self._models, [text[:_EMBEDDED] for text in texts])
        index = Vectors(vectors)
        return lambda query, count: index.nearest(
            self._session.embed(label, [model], [query[:_EMBEDDED]])[1][0], count
        )


def _full_text(texts: list[str]) -> _Search:
    index, lock = sqlite3.connect(":memory:", check_same_thread=False), threading.Lock()
    index.execute("create virtual table phrases using fts5(text, content='', tokenize='porter unicode61')")
    index.executemany("insert into phrases (rowid, text) values (?, ?)", enumerate(map(sendable, texts)))

    def search(query: str, count: int) -> list[int]:
        # Quoted, so that no word of a row is taken for FTS5's syntax.
        words = [f'"{word}"' for word in dict.fromkeys(re.findall(r"\w+", query.lower()))][:_MOST_WORDS]
        statement = "select rowid from phrases where phrases match ? order by rank, rowid limit ?"
        with lock:
            return [at for (at,) in index.execute(statement, (" OR ".join(words), count))] if words else []

    return search
