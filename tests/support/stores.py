"""The invariants of docs/store.md, checked after a crash."""

from contextlib import closing

from mrtree.store import addresses, opening


def check_store(folder):
    """Every entry matches its checksum, and all that finished work stands on is there."""
    with closing(opening.open_to_read(str(folder))) as database:
        keys = database.keys(b"")
        assert None not in database.get_all(keys)
        needs = database.needs(key for key in keys if not key.startswith(addresses.TOP))
        assert needs <= set(keys)
