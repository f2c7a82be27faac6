"""Flags for what a call read of its input. They are recorded as the call runs, and stored with its result.

A result is reused wherever the things that its call read are the same. So a renamed file is not mapped
again, unless the call asked for its name.
"""

NAME = 1  # `File.name`, or `source().path` or `.name`
LINE = 2  # `source().line`
ROOT = 4  # `source().root`
STAMP = 8  # the file itself, by its path or in part, so any change to its stamp counts
CONTENT = 16  # all of its content, decompressed
BYTES = 32  # all of its bytes as they are on disk
DELIMITER = 64  # `source().delimiter`
