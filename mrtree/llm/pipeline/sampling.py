"""`value_sampling`: which rows of a group its model reads. The same group always gives the same sample."""

from __future__ import annotations

import heapq
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from mrtree.llm import extras
from mrtree.llm.client.session import Session, Vector
from mrtree.llm.digests import digest
from mrtree.llm.pipeline import config
from mrtree.llm.places import Place
from mrtree.llm.steps import Row, Rows
from mrtree.llm.templates import Template
from mrtree.llm.vectors import Vectors

Sampler = Callable[[Rows, Any], Iterable[Row]]  # from a group and its `reduce_key`

_EMBEDDED = 1000  # characters of a row


def embedded_text(data: dict[str, Any], keys: Sequence[str]) -> str:
    return " ".join(str(data[key]) for key in keys or data if key in data)[:_EMBEDDED]


def sampler(settings: config.ValueSampling, place: Place, session: Session, label: str) -> Sampler:
    method, size = settings.method, settings.sample_size
    if not method or not size:
        raise place.mistake(f"{'sample_size' if method else 'method'} is missing")
    if method in ("sem_sim", "semantic_similarity") and settings.query_text is None:
        raise place.mistake("query_text is missing")
    if method == "cluster":
        extras.need("cluster", place.says("the method cluster"))
    models = session.embedders(settings.embedding_model) if method not in ("first_n", "random") else []
    query = Template(settings.query_text or "", place / "query_text", may_use=["reduce_key"])

    def chosen(rows: Rows, key: Any) -> Iterable[int]:
        if method == "random":
            return (at for _, at in heapq.nsmallest(size, _lots(rows)))
        texts = [embedded_text(row.data, settings.embedding_keys) for row in rows]
        if method == "cluster":
            return _representatives(session.embed(label, models, texts)[1], size)
        *vectors, wanted = session.embed(label, models, [*texts, query.render(reduce_key=key)])[1]
        return Vectors(vectors).nearest(wanted, size)

    def sample(rows: Rows, key: Any) -> list[Row]:
        if method == "first_n" or len(rows) <= size:
            return list(islice(rows, size))
        numbers = set(chosen(rows, key))
        return [row for at, row in enumerate(rows) if at in numbers]

    return sample


def _lots(rows: Rows) -> Iterator[tuple[bytes, int]]:
    """A row's lot is drawn from its content, so a new row changes one member of the sample at most."""
    seen: Counter[bytes] = Counter()
    for at, row in enumerate(rows):
        seen[content := digest(row.data)] += 1
        yield digest(content, seen[content]), at


def _representatives(vectors: Sequence[Vector], size: int) -> list[int]:
    """The row nearest to each centre of k-means. There are fewer if fewer rows differ."""
    import numpy
    from scipy.cluster.vq import kmeans2, vq

    points, firsts = numpy.unique(numpy.array(vectors, float), axis=0, return_index=True)
    if len(points) <= size:
        return list(firsts.tolist())
    with warnings.catch_warnings(action="ignore"):  # of an empty cluster, which is one row less
        centres, _ = kmeans2(points, size, minit="++", rng=numpy.random.default_rng(42))
    return list(firsts[vq(centres, points)[0]].tolist())
