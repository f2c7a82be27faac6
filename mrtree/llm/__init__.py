"""Model jobs from Python: DocETL's operations on a `Frame`, and a model as the reducer of any `Job`."""

from mrtree.llm.client.agents import Agent, tool
from mrtree.llm.frame import Frame, from_list, read_csv, read_dir, read_json, read_parquet
from mrtree.llm.job_reducer import reducer

__all__ = [
    "Agent",
    "Frame",
    "default_model",
    "from_list",
    "read_csv",
    "read_dir",
    "read_json",
    "read_parquet",
    "reducer",
    "tool",
]

default_model: str | None = None  # for what names no model of its own
