"""A job's saved work: one LMDB database, and pack files for large blocks. docs/store.md has the format."""
