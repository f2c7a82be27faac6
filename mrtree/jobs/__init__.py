"""The built-in jobs. Each module in `NAMES` has a `job`. This file is imported at every start."""

NAMES = ("wordcount", "extensions", "duplicates", "index", "stats", "summarize", "extract")
