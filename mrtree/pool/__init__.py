"""`mrtree.map`, `mrtree.imap` and `mrtree.Pool`, which stand in for `multiprocessing.Pool`.

Each map is scheduled by `plan.scheduler` and runs on an ordinary engine. Its values come back in messages, so
it has no store unless it has a name.

interface    the public functions and class       running_map   one map's items, tasks and results
dispatcher   the thread that drives the engine    results       the caller's end of a map
progress     a map's view and records             saved_calls   the results of a named map
failures     whether failures are tolerated
"""

from mrtree.pool.interface import Pool, imap, map

__all__ = ["Pool", "imap", "map"]
