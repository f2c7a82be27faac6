"""Flags for what a call read of its input. They are recorded as the call runs, and stored with its result.

A result is reused wherever the things that its call read are the same. So a renamed file is not mapped
again, unless the call asked for its name.
"""

NAME = 1  # the name or the path, of a `File` or of `source()`
LINE = 2  # `source().line`
ROOT = 4  # `source().root`
STAMP = 8  # a whole file, by its path or in part, so any change to its stamp counts
CONTENT = 16  # all of its content, decompressed
BYTES = 32  # all of its bytes as they are on disk
DELIMITER = 64  # `source().delimiter`
PICKLED = 128  # the `File` is in the result with its stamp, which therefore counts even under --checksum
