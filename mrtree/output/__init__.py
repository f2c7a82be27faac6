"""Writing an answer: its formats, and the files and streams that it goes to."""

from mrtree.output.answer import ResultRows
from mrtree.output.destination import FORMATS, Destination
from mrtree.output.files import check_writable, write_atomically
from mrtree.output.forms import NoForm, json_form, to_json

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
