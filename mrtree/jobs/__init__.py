"""The built-in jobs, written on the public API alone. Each module in `NAMES` has a `job`."""

NAMES = ("wordcount", "extensions", "duplicates", "index", "stats", "summarize")
