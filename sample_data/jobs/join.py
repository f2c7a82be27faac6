"""Join two tables on their `route` column, to find what each route earned.

mrtree run sample_data/jobs/join.py sample_data/routes.csv sample_data/sailings.csv
"""

from decimal import Decimal
from pathlib import Path

from mrtree import Job, source


def by_route(record):
    # The root is the argument that a record came from, so either side could as well be a folder.
    yield record["route"], (Path(source().root).stem, record)


def revenue(route, tagged):
    sides = {"routes": [], "sailings": []}
    for side, record in tagged:
        sides[side].append(record)
    [details] = sides["routes"]
    passengers = sum(int(sailing["passengers"]) for sailing in sides["sailings"])
    return {"to": details["to"], "passengers": passengers, "revenue": passengers * Decimal(details["fare"])}


job = Job(mapper=by_route, each="record", reducer=revenue, key_names=("route",))
