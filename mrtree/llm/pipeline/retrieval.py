"""Chooses rows by their content: retrievers, which search a dataset, and a reduce's `value_sampling`.

Full-text search uses SQLite's FTS5, embeddings are searched exactly, and the two are combined by reciprocal
rank fusion. Each worker builds its index in memory on its first query, so none is stale.
"""

from __future__ import annotations

import heapq
import re
import sqlite3
import threading
import warnings
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from mrtree.errors import CallError, MrtreeError
from mrtree.llm import extras
from mrtree.llm.client import ModelClient, Vector, sendable
from mrtree.llm.hashing import content_hash
from mrtree.llm.pipeline import config
from mrtree.llm.steps import Row, RowGroup
from mrtree.llm.templates import ConfigLocation, Template


class VectorIndex:
    """Exact search among unit vectors, by SimSIMD, which needs no NumPy."""

    def __init__(self, vectors: Sequence[Vector]) -> None:
        self._count = len(vectors)
        self._matrix = _matrix(vectors) if vectors else None

    def cosines(self, query: Vector) -> list[float]:
        import simsimd

        if self._matrix is None:
            return []
        table: Any = memoryview(simsimd.cdist(_matrix([query]), self._matrix, metric="dot"))  # type: ignore[arg-type]
        return list(table.tolist()[0])

    def nearest(self, query: Vector, count: int) -> list[int]:
        """Return the numbers of the `count` nearest vectors, the nearest first."""
        return heapq.nlargest(count, range(self._count), key=self.cosines(query).__getitem__)


def _matrix(vectors: Sequence[Vector]) -> Any:
    flat = array("f")
    for vector in vectors:
        flat.extend(vector)
    return memoryview(flat).cast("B").cast("f", (len(vectors), len(vectors[0])))


NO_HITS = "No extra context available."

_HIT = 1000  # characters
_EMBEDDED = 8000
_MOST_WORDS = 500  # of a query
_FUSION = 60  # the usual constant of reciprocal rank fusion

_Search = Callable[[str, int], list[int]]


class Retriever:
    """Searches the rows of a dataset or an earlier step, for context to add to a prompt."""

    def __init__(
        self,
        settings: config.RetrieverConfig,
        location: ConfigLocation,
        client: ModelClient,
        rows: Callable[[], Sequence[Row]],
    ) -> None:
        indexed = {"fts", "embedding"} if "hybrid" in settings.index_types else set(settings.index_types)
        query = settings.query or config.QueryConfig()
        kinds = [kind for kind in ("fts", "embedding") if query.mode in (None, "hybrid", kind)]
        if query.mode and not indexed.issuperset(kinds):
            raise (location / "query" / "mode").error(
                f"{query.mode} needs index_types to have {' and '.join(kinds)}"
            )
        self._kinds = [kind for kind in kinds if kind in indexed]
        self._sources = {"fts": settings.fts, "embedding": settings.embedding}
        self._top = query.top_k
        self._location = location
        self._session = client
        self._rows = rows
        self.phrases = {kind: self._template(kind, "index_phrase", ["input"]) for kind in self._kinds}
        model = settings.embedding.model if settings.embedding else None
        self._models = client.embedders(model) if "embedding" in self._kinds else []
        self._lock = threading.Lock()
        self._built: tuple[list[str], dict[str, _Search]] | None = None

    def _template(self, kind: str, key: str, variables: Sequence[str]) -> Template:
        for section in kind, "fts":  # embeddings take the full-text phrases if they have none
            if source := getattr(self._sources[section], key, None):
                return Template(source, self._location / section / key, may_use=variables)
        raise (self._location / kind).error(f"{key} is missing")

    def queries(self, variables: Sequence[str]) -> dict[str, Template]:
        """Return the query template of each kind of search, for an operation that has these variables."""
        return {kind: self._template(kind, "query_phrase", variables) for kind in self._kinds}

    def context(self, queries: dict[str, Template], **variables: Any) -> str:
        """Return the best hits for the queries, as text."""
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
            raise MrtreeError(self._location.message(f"cannot be indexed: {error}")) from None
        return phrases[self._kinds[0]], searches

    def _nearest(self, texts: list[str]) -> _Search:
        label = f"{self._location.owner}, embeddings"
        model, vectors = self._session.embed(label, self._models, [text[:_EMBEDDED] for text in texts])
        index = VectorIndex(vectors)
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


Sampler = Callable[[RowGroup, Any], Iterable[Row]]  # from a group and its `reduce_key`

_SAMPLED_CHARACTERS = 1000  # characters of a row


def embedded_text(data: dict[str, Any], keys: Sequence[str]) -> str:
    """Return the text by which a row is embedded."""
    return " ".join(str(data[key]) for key in keys or data if key in data)[:_SAMPLED_CHARACTERS]


def sampler(
    settings: config.ValueSamplingConfig, location: ConfigLocation, client: ModelClient, label: str
) -> Sampler:
    """Return the function that chooses which rows of a group are read. It has no randomness."""
    method, size = settings.method, settings.sample_size
    if not method or not size:
        raise location.error(f"{'sample_size' if method else 'method'} is missing")
    if method in ("sem_sim", "semantic_similarity") and settings.query_text is None:
        raise location.error("query_text is missing")
    if method == "cluster":
        extras.need("cluster", location.message("the method cluster"))
    models = client.embedders(settings.embedding_model) if method not in ("first_n", "random") else []
    query = Template(settings.query_text or "", location / "query_text", may_use=["reduce_key"])

    def chosen(rows: RowGroup, key: Any) -> Iterable[int]:
        if method == "random":
            return (at for _, at in heapq.nsmallest(size, _random_ranks(rows)))
        texts = [embedded_text(row.data, settings.embedding_keys) for row in rows]
        if method == "cluster":
            return _representatives(client.embed(label, models, texts)[1], size)
        *vectors, wanted = client.embed(label, models, [*texts, query.render(reduce_key=key)])[1]
        return VectorIndex(vectors).nearest(wanted, size)

    def sample(rows: RowGroup, key: Any) -> list[Row]:
        if method == "first_n" or len(rows) <= size:
            return list(islice(rows, size))
        numbers = set(chosen(rows, key))
        return [row for at, row in enumerate(rows) if at in numbers]

    return sample


def _random_ranks(rows: RowGroup) -> Iterator[tuple[bytes, int]]:
    """Yield a rank for each row from its content, so that a new row changes a sample by one at most."""
    seen: Counter[bytes] = Counter()
    for at, row in enumerate(rows):
        seen[content := content_hash(row.data)] += 1
        yield content_hash(content, seen[content]), at


def _representatives(vectors: Sequence[Vector], size: int) -> list[int]:
    """Return the row nearest to each centre of k-means. There are fewer if fewer rows differ."""
    import numpy
    from scipy.cluster.vq import kmeans2, vq

    points, firsts = numpy.unique(numpy.array(vectors, float), axis=0, return_index=True)
    if len(points) <= size:
        return list(firsts.tolist())
    with warnings.catch_warnings(action="ignore"):  # of an empty cluster, which is one row less
        centres, _ = kmeans2(points, size, minit="++", rng=numpy.random.default_rng(42))
    return list(firsts[vq(centres, points)[0]].tolist())
