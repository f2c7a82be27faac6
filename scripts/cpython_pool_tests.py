"""Run the Pool tests of the installed Python's own test suite against `mrtree.Pool`.

Prints each test that does not pass, with the reason, and exits 1 if one fails for no known reason.
"""

import sys
import unittest
import warnings
from unittest import mock

from test import _test_multiprocessing as cpython

import mrtree

CLASSES = "_TestPool", "_TestPoolWorkerErrors", "_TestPoolWorkerLifetime"
LEFT_OUT = "calls a method that mrtree.Pool leaves out"
DIFFERENCES = {
    "test_traceback": f"{LEFT_OUT}: apply",
    "test_make_pool": "reads the private list Pool._pool",
    "test_pool_worker_lifetime": "reads the private list Pool._pool",
    "test_map_unplicklable": "expects the pickling error itself; mrtree raises MrtreeError from it",
    "test_map_no_failfast": "expects the call's own exception; mrtree raises Incomplete from it",
    "test_resource_warning": "expects a ResourceWarning; a pool that is dropped just stops its workers",
    "test_imap_handle_iterable_exception": "expects the iterable's error before the rest of its chunk",
    "test_worker_finalization_via_atexit_handler_of_multiprocessing": "does not use the pool under test",
}


def run(case: type[unittest.TestCase], name: str) -> str | None:
    """Return why a test did not pass, or None if it did."""
    if name.endswith("atexit_handler_of_multiprocessing"):  # it runs a script of its own
        return DIFFERENCES[name]
    result = unittest.TestResult()
    unittest.TestSuite([case(name)]).run(result)
    for _, trace in result.errors + result.failures:
        if "mrtree.Pool has no " in trace and name not in DIFFERENCES:
            return f"{LEFT_OUT}: {trace.rpartition('has no ')[2].split(';')[0].strip()}"
        return DIFFERENCES.get(name) or f"UNEXPECTED\n{trace}"
    return next((f"skipped: {why}" for _, why in result.skipped), None)


def main() -> int:
    warnings.simplefilter("ignore")
    outcomes = {}
    with mock.patch("multiprocessing.Pool", mrtree.Pool):
        for tests in map(vars(cpython).get, CLASSES):
            case = type(
                tests.__name__, (tests, unittest.TestCase), {"TYPE": "processes", "Pool": mrtree.Pool}
            )
            for name in unittest.defaultTestLoader.getTestCaseNames(case):
                outcomes[name] = run(case, name)
    for name, why in outcomes.items():
        print(f"{name}: {why or 'passes'}")
    print(f"{sum(why is None for why in outcomes.values())} of {len(outcomes)} pass")
    return any("UNEXPECTED" in (why or "") for why in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
