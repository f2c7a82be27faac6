"""One LMDB environment per job. docs/store.md has the format and its invariants."""
