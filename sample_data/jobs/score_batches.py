"""Score records in batches, with a model that each worker loads once.

mrtree run sample_data/jobs/score_batches.py sample_data/corpus -o scores.csv

The model here is a few made-up word weights. A real one has the same shape: slow to load, and quicker for
each text when it is given many at once.
"""

import json
import math
import re
from pathlib import Path

from mrtree import Job

WEIGHTS = Path(__file__).with_name("complaint_model.json")


class Model:
    def __init__(self):
        saved = json.loads(WEIGHTS.read_text())
        self.bias, self.weights = saved["bias"], saved["weights"]

    def predict(self, texts):
        """Return, for each text, the probability that it is a complaint."""
        sums = (sum(self.weights.get(word, 0) for word in re.findall(r"\w+", it.lower())) for it in texts)
        return [1 / (1 + math.exp(-self.bias - total)) for total in sums]


def score(docs, model):
    scores = model.predict([doc["text"] for doc in docs])
    return [{"id": doc["id"], "complaint": round(it, 3)} for doc, it in zip(docs, scores, strict=True)]


job = Job(score, each="record", emits="records", batch=256, setup=Model, depends=[WEIGHTS])
