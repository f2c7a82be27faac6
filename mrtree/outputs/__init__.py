"""Writing an answer: its formats, and the files and streams that it goes to."""

from mrtree.outputs.answer import Answer
from mrtree.outputs.destination import FORMATS, Destination
from mrtree.outputs.files import check_writable, write_atomically
from mrtree.outputs.forms import NoForm, json_form, to_json

__all__ = [
    "FORMATS",
    "Answer",
    "Destination",
    "NoForm",
    "check_writable",
    "json_form",
    "to_json",
    "write_atomically",
]
