"""The hash function behind every cache key."""

from xxhash import xxh3_128_digest


def cache_key(*parts: object) -> bytes:
    """Return a 16-byte hash of strings, bytes, numbers, None, and lists or tuples of these."""
    return xxh3_128_digest(ascii(parts).encode())
