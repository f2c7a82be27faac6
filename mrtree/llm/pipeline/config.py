"""DocETL's pipeline format, as far as mrtree runs it. A key that is not here is refused by name."""

# Pydantic copies a default for each instance.
# ruff: noqa: RUF012

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, InstanceOf

from mrtree.llm.client.agents import Agent
from mrtree.llm.pipeline.sections import Section

Count = Annotated[int, Field(gt=0)]
Tries = Annotated[int, Field(ge=0)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else _listed(value))
]
Types = Annotated[dict[str, Any], Field(min_length=1)]


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


# Operations


class Input(Section):
    types: Types = Field(alias="schema")


class Output(Input):
    mode: Literal["tools", "structured_output"] | None = None


class MapOutput(Output):
    n: Count = 1


class ReduceOutput(Output):
    lineage: Names = []


class Gleaning(Section):
    num_rounds: Count
    validation_prompt: str
    condition: str | None = Field(None, alias="if")
    model: Name | None = None


class ValueSampling(Section):
    enabled: bool
    method: Literal["random", "first_n", "cluster", "sem_sim", "semantic_similarity"] | None = None
    sample_size: Count | None = None
    embedding_model: Name | None = None
    embedding_keys: Names = []
    query_text: str | None = None


class Operation(Section):
    idle: ClassVar[tuple[str, ...]] = (
        "recursively_optimize",
        "flush_partial_results",
        "concurrent_thread_count",
        "fold_time",
        "merge_time",
    )
    name: Name
    type: str
    sample: Count | None = None
    skip_on_error: bool = False
    optimize: bool = False


class Asking(Operation):
    model: Name | None = None
    timeout: Annotated[float, Field(gt=0)] = 120
    max_retries_per_timeout: Tries = 2
    litellm_completion_kwargs: dict[str, Any] = {}
    bypass_cache: bool | None = None
    rules: Names = Field([], alias="validate")
    num_retries_on_validate_failure: Tries = 2
    gleaning: Gleaning | None = None
    enable_observability: bool = False
    verbose: bool = False
    manually_fix_errors: Literal[False] = False


class Prompting(Asking):
    limit: Count | None = None
    retriever: Name | None = None
    save_retriever_output: bool = False
    agent: InstanceOf[Agent] | None = None


class Map(Prompting):
    prompt: str | None = None
    output: MapOutput | None = None
    drop_keys: Names = []
    batch_prompt: str | None = None
    max_batch_size: Count | None = None


class Filter(Prompting):
    prompt: str
    output: Output


class Branch(Section):
    name: str | None = None
    prompt: str
    output_keys: Annotated[Names, Field(min_length=1)]
    model: Name | None = None
    gleaning: Gleaning | None = None


class ParallelMap(Asking):
    prompts: Annotated[list[Branch], Field(min_length=1)]
    output: Output
    drop_keys: Names = []


class Reduce(Prompting):
    reduce_key: Annotated[Names, Field(min_length=1)]
    prompt: str
    output: ReduceOutput
    input: Input | None = None
    pass_through: bool = False
    associative: bool = True
    fold_prompt: str | None = None
    fold_batch_size: Count | None = None
    merge_prompt: str | None = None
    merge_batch_size: Annotated[int, Field(ge=2)] | None = None
    value_sampling: ValueSampling | None = None
    persist_intermediates: bool = False
    synthesize_resolve: bool = True


class Resolve(Asking):
    comparison_prompt: str
    resolution_prompt: str
    output: Output
    input: Input | None = None
    comparison_model: Name | None = None
    resolution_model: Name | None = None
    embedding_model: Name | None = None
    blocking_keys: Names = []
    blocking_threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    blocking_conditions: Names = []
    limit_comparisons: Count | None = None
    embedding_batch_size: Count = 256
    compare_batch_size: Count = 100


class Unnest(Operation):
    unnest_key: Name
    keep_empty: bool = False
    expand_fields: Names | None = None
    recursive: bool = False
    depth: Count | None = None


class SplitSizes(Section):
    num_tokens: Count | None = None
    delimiter: Name | None = None
    num_splits_to_group: Count | None = None
    model: str | None = None


class Split(Operation):
    idle = (*Operation.idle, "model")
    split_key: Name
    method: Literal["token_count", "delimiter"]
    method_kwargs: SplitSizes


class Middle(Section):
    content_key: Name | None = None


class End(Middle):
    count: Annotated[float, Field(ge=0)]


class Side(Section):
    head: End | None = None
    middle: Annotated[Middle | None, BeforeValidator(lambda value: value or {})] = None
    tail: End | None = None


class Sides(Section):
    previous: Side | None = None
    next: Side | None = None


class Gather(Operation):
    content_key: Name
    doc_id_key: Name
    order_key: Name
    peripheral_chunks: Sides | None = None
    doc_header_key: Name | None = None
    main_chunk_start: str = "--- Begin Main Chunk ---"
    main_chunk_end: str = "--- End Main Chunk ---"


class Code(Operation):
    code: str
    limit: Count | None = None


class CodeMap(Code):
    drop_keys: Names = []


class CodeReduce(Code):
    reduce_key: Annotated[Names, Field(min_length=1)] = ["_all"]
    pass_through: bool = False


# The rest of a pipeline


class Dataset(Section):
    type: Literal["file", "memory"]
    path: Any
    source: Literal["local"] = "local"
    parsing: list[dict[str, Any]] = []


class ParsingTool(Section):
    name: Name
    function_code: str


class Phrases(Section):
    index_phrase: str | None = None
    query_phrase: str | None = None


class EmbeddedPhrases(Phrases):
    model: Name | None = None


class Query(Section):
    mode: Literal["fts", "embedding", "hybrid"] | None = None
    top_k: Count = 5


class Retriever(Section):
    idle = ("index_dir",)
    type: Literal["lancedb"]
    dataset: Name
    index_types: Annotated[list[Literal["fts", "embedding", "hybrid"]], Field(min_length=1)]
    build_index: Literal["if_missing", "always"] = "always"
    fts: Phrases | None = None
    embedding: EmbeddedPhrases | None = None
    query: Query | None = None


class SystemPrompt(Section):
    persona: str | None = None
    dataset_description: str | None = None


class RateLimit(Section):
    count: Annotated[float, Field(gt=0)]
    per: Annotated[float, Field(gt=0)] = 1
    unit: str = "second"


class Fallback(Section):
    model_name: Name
    litellm_params: dict[str, Any] = {}


Fallbacks = list[
    Annotated[
        Fallback, BeforeValidator(lambda value: {"model_name": value} if isinstance(value, str) else value)
    ]
]


class Step(Section):
    name: Name
    input: Name | None = None
    operations: list[Any] = []


class Destination(Section):
    idle = ("intermediate_dir",)
    type: Literal["file"] = "file"
    path: Name | None = None


class Steps(Section):
    steps: Annotated[list[Step], Field(min_length=1)]
    output: dict[str, Any] = {}


class Pipeline(Section):
    idle = ("optimizer_config", "plan_rewrites", "interactive_ui")
    datasets: dict[str, Dataset] = {}
    operations: list[dict[str, Any]] = []
    pipeline: Steps
    retrievers: dict[str, dict[str, Any]] = {}
    parsing_tools: list[ParsingTool] = []
    default_model: Name | None = None
    default_lm_api_base: Name | None = None
    default_embedding_api_base: Name | None = None
    fallback_models: Fallbacks = []
    fallback_embedding_models: Fallbacks = []
    bypass_cache: bool = False
    system_prompt: SystemPrompt | None = None
    rate_limits: dict[Literal["llm_call", "llm_tokens", "embedding_call"], list[RateLimit]] = {}
