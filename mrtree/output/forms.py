"""The earlier name of `values`."""

from mrtree.output.values import NoForm, to_json

__all__ = ["NoForm", "to_json"]
