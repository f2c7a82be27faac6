"""Calls that mostly wait, as on a web service: 16 at a time, at most 100 a second, tried again if they fail.

mrtree run sample_data/jobs/slow_service.py sample_data/docs
"""

import asyncio

from mrtree import Job, reducers

TOPICS = {
    "weather": ("fog", "gale", "storm", "wind"),
    "money": ("fare", "pay", "refund"),
    "delays": ("delay", "late"),
}


async def classify(text):
    """Stands in for the service, so that this runs without a network."""
    await asyncio.sleep(0.2)
    words = text.lower().split()
    return [topic for topic, stems in TOPICS.items() if any(word.startswith(stems) for word in words)]


async def topics(file):
    return [(topic, file.path.name) for topic in await classify(file.text)]


job = Job(
    mapper=topics,
    reducer=reducers.collect,
    concurrency=16,
    rate="100/s",
    retries=2,
    timeout=30,
    key_names=("topic",),
)
