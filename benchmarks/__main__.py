"""Time mrtree against its peers, or check it at its limits. benchmarks/README.md describes each workload."""

import argparse
import json
import os
import pkgutil
import platform
import sys
from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks.chart import chart
from benchmarks.data import Data
from benchmarks.measure import Bench, Invalid
from benchmarks.races import Skipped
from benchmarks.results import Result


def find_workloads() -> dict[str, dict[str, Callable[[Bench], Result]]]:
    """Return the `WORKLOADS` of each module in this package, under the module's name, which is a group."""
    names = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = {name: import_module(f"benchmarks.{name}") for name in names if not name.startswith("_")}
    return {name: module.WORKLOADS for name, module in modules.items() if hasattr(module, "WORKLOADS")}


GROUPS = find_workloads()
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}


def parse() -> argparse.Namespace:
    groups = " ".join(f"{group}: {', '.join(names)}." for group, names in GROUPS.items())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"one, a group or all; default: races. {groups}")
    add("-j", "--workers", type=int, default=2, metavar="N", help="for mrtree and peers alike; default: 2")
    add("--rounds", type=int, default=3, metavar="N", help="timed rounds; default: 3")
    add("--scale", type=float, default=1.0, metavar="X", help="of the data that is made; default: 1")
    add("--data", type=Path, metavar="DIR", help="use the docs/, tiny/ and table.csv that are here")
    cache = user_cache_path("mrtree-benchmarks")
    add("--scratch", type=Path, default=cache, metavar="DIR", help=f"for data and stores; default: {cache}")
    add("--load", type=Path, metavar="FILE", help="start from saved results, and run only what is named")
    add("--save", type=Path, metavar="FILE", help="write the results as JSON")
    add("--chart", type=Path, metavar="FILE", help="draw the races as SVG")
    args = parser.parse_args()
    asked = args.workloads or ([] if args.load else ["races"])
    args.workloads = [name for group in asked for name in (GROUPS | {"all": WORKLOADS}).get(group, [group])]
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"no workload is called {unknown[0]}. {groups}")
    if min(args.workers, args.rounds, args.scale) <= 0:
        parser.error("--workers, --rounds and --scale must be more than 0")
    for folder in filter(None, [args.data, args.save and args.save.parent, args.chart and args.chart.parent]):
        if not folder.is_dir():
            parser.error(f"there is no folder {folder}")
    return args


def main() -> int:
    args = parse()
    data = Data(args.scratch.resolve(), args.scale, args.data and args.data.resolve())
    bench = Bench(data, args.workers, args.rounds)
    machine = (
        f"{bench.workers} workers on {len(os.sched_getaffinity(0))} cores, {platform.system()} "
        f"{platform.machine()}, Python {platform.python_version()}, median of {bench.rounds}"
    )
    results = {}
    if args.load:
        saved = json.loads(args.load.read_text())
        if args.workloads and saved["machine"] != machine:
            sys.exit(f"{args.load} was measured with {saved['machine']}, and this is {machine}")
        machine = saved["machine"]
        results = {name: Result.load(result) for name, result in saved["results"].items()}
    print(machine)
    failed = False
    for name in dict.fromkeys([*results, *args.workloads]):
        try:
            if name in args.workloads:
                results[name] = WORKLOADS[name](bench)
            print("", *results[name].lines(), sep="\n", flush=True)
        except Skipped as reason:
            print(f"\n{name} is skipped: it {reason}", flush=True)
        except Invalid as error:
            print(f"\n{name} FAILED: {error}", file=sys.stderr)
            results.pop(name, None)
            failed = True
    if args.save:
        saved = {"machine": machine, "results": {name: asdict(result) for name, result in results.items()}}
        args.save.write_text(json.dumps(saved, indent=1) + "\n")
    if args.chart:
        args.chart.write_text(chart(results.values(), machine))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
