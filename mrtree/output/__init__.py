"""Writing a job's result: the formats, and the files and streams that they go to.

values        the JSON and text form of each kind of value    rows          a result, as blocks of rows
columns       how rows become a table                         encoders      the text formats, and pickle
pickles       pickles whose bytes depend only on the values   parquet       Arrow types, and Parquet
compression   gzip, zstd, bzip2 and xz                        terminal      the table that a person sees
parts         encoding in parts, in workers or in place       destination   a file, shards, a URL or stdout
files         atomic files                                    remote        object stores
map_output    --map-output: one file for each input           receipts      which files a job wrote
"""

from mrtree.output.destination import Destination
from mrtree.output.files import check_writable, write_atomically
from mrtree.output.parts import FORMATS
from mrtree.output.rows import ResultRows
from mrtree.output.values import NoForm, json_form, to_json

__all__ = [
    "FORMATS",
    "Destination",
    "NoForm",
    "ResultRows",
    "check_writable",
    "json_form",
    "to_json",
    "write_atomically",
]
