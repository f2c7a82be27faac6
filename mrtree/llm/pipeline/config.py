"""Reads a pipeline's YAML file into checked settings. A key that is not declared here is refused by name."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, InstanceOf, ValidationError

from mrtree.errors import CallError, MrtreeError
from mrtree.llm.agents import Agent
from mrtree.llm.templates import ConfigLocation, KeyPath, suggestion
from mrtree.sources.file import File
from mrtree.text import shorten


class ConfigSection(BaseModel):
    """A mapping in a pipeline's settings. Each subclass declares the keys of one."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)
    # Keys that only steer DocETL's optimiser, checkpoints or threads. They get a notice.
    ignored: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def read(cls, given: Any, location: ConfigLocation, ignored: list[str]) -> Self:
        """Check settings, or raise `UsageError`. Keys that have no effect are added to `ignored`."""
        if isinstance(given, Mapping):
            ignored += [key for key in given if key in cls.ignored]
            given = {
                key: value for key, value in given.items() if key not in cls.ignored and value is not None
            }
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            # A misspelt key is also a missing one, and the misspelling says more.
            error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
        *outer, key = error["loc"] or [""]
        for part in outer:
            location /= part
        if error["type"] == "missing":
            raise location.error(f"{key} is missing")
        if key != "":
            location /= key
        if error["type"] == "extra_forbidden":
            raise location.error(
                _REFUSED.get(str(key)) or f"unknown key; {suggestion(key, _keys(cls, outer))}"
            )
        wanted = "should be a mapping" if error["type"] in ("model_type", "dict_type") else error["msg"]
        raise location.error(f"{wanted.removeprefix('Input ')}, not {shorten(repr(error['input']), 60)}")


_REFUSED = dict.fromkeys(
    ("calibrate", "num_calibration_docs", "pdf_url_key", "cascade", "clustering_method"),
    "not supported",
) | {
    "tools": "not supported; in the Python form, pass agent=llm.Agent(tools)",
    "llm_api_keys": "not supported; put keys in the environment or in .env",
}


def _keys(section: Any, path: Sequence[str | int]) -> list[str]:
    """Return the keys of the section at `path`."""
    for part in path:
        if part in section.model_fields:
            section = _section_in(section.model_fields[part].annotation) or section
    return [field.alias or name for name, field in section.model_fields.items()]


def _section_in(annotation: Any) -> Any:
    inner = (_section_in(argument) for argument in getattr(annotation, "__args__", ()))
    return annotation if hasattr(annotation, "model_fields") else next(filter(None, inner), None)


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


class InputConfig(ConfigSection):
    types: Types = Field(alias="schema")


class OutputConfig(InputConfig):
    mode: Literal["tools", "structured_output"] | None = None


class MapOutputConfig(OutputConfig):
    n: Count = 1


class ReduceOutputConfig(OutputConfig):
    lineage: Names = []


class GleaningConfig(ConfigSection):
    num_rounds: Count
    validation_prompt: str
    condition: str | None = Field(None, alias="if")
    model: Name | None = None


class ValueSamplingConfig(ConfigSection):
    enabled: bool
    method: Literal["random", "first_n", "cluster", "sem_sim", "semantic_similarity"] | None = None
    sample_size: Count | None = None
    embedding_model: Name | None = None
    embedding_keys: Names = []
    query_text: str | None = None


class OperationConfig(ConfigSection):
    ignored: ClassVar[tuple[str, ...]] = (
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


class ModelOperationConfig(OperationConfig):
    """The keys of every operation that calls a model."""

    model: Name | None = None
    timeout: Annotated[float, Field(gt=0)] = 120
    max_retries_per_timeout: Tries = 2
    litellm_completion_kwargs: dict[str, Any] = {}
    bypass_cache: bool | None = None
    rules: Names = Field([], alias="validate")
    num_retries_on_validate_failure: Tries = 2
    gleaning: GleaningConfig | None = None
    enable_observability: bool = False
    verbose: bool = False
    manually_fix_errors: Literal[False] = False


class PromptOperationConfig(ModelOperationConfig):
    """The further keys of map, filter and reduce."""

    limit: Count | None = None
    retriever: Name | None = None
    save_retriever_output: bool = False
    agent: InstanceOf[Agent] | None = None


class MapConfig(PromptOperationConfig):
    prompt: str | None = None
    output: MapOutputConfig | None = None
    drop_keys: Names = []
    batch_prompt: str | None = None
    max_batch_size: Count | None = None


class FilterConfig(PromptOperationConfig):
    prompt: str
    output: OutputConfig


class BranchConfig(ConfigSection):
    name: str | None = None
    prompt: str
    output_keys: Annotated[Names, Field(min_length=1)]
    model: Name | None = None
    gleaning: GleaningConfig | None = None


class ParallelMapConfig(ModelOperationConfig):
    prompts: Annotated[list[BranchConfig], Field(min_length=1)]
    output: OutputConfig
    drop_keys: Names = []


class ReduceConfig(PromptOperationConfig):
    reduce_key: Annotated[Names, Field(min_length=1)]
    prompt: str
    output: ReduceOutputConfig
    input: InputConfig | None = None
    pass_through: bool = False
    associative: bool = True
    fold_prompt: str | None = None
    fold_batch_size: Count | None = None
    merge_prompt: str | None = None
    merge_batch_size: Annotated[int, Field(ge=2)] | None = None
    value_sampling: ValueSamplingConfig | None = None
    persist_intermediates: bool = False
    synthesize_resolve: bool = True


class ResolveConfig(ModelOperationConfig):
    comparison_prompt: str
    resolution_prompt: str
    output: OutputConfig
    input: InputConfig | None = None
    comparison_model: Name | None = None
    resolution_model: Name | None = None
    embedding_model: Name | None = None
    blocking_keys: Names = []
    blocking_threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    blocking_conditions: Names = []
    limit_comparisons: Count | None = None
    embedding_batch_size: Count = 256
    compare_batch_size: Count = 100


class UnnestConfig(OperationConfig):
    unnest_key: Name
    keep_empty: bool = False
    expand_fields: Names | None = None
    recursive: bool = False
    depth: Count | None = None


class SplitSizesConfig(ConfigSection):
    num_tokens: Count | None = None
    delimiter: Name | None = None
    num_splits_to_group: Count | None = None
    model: str | None = None


class SplitConfig(OperationConfig):
    ignored = (*OperationConfig.ignored, "model")
    split_key: Name
    method: Literal["token_count", "delimiter"]
    method_kwargs: SplitSizesConfig


class MiddleConfig(ConfigSection):
    content_key: Name | None = None


class EndConfig(MiddleConfig):
    count: Annotated[float, Field(ge=0)]


class SideConfig(ConfigSection):
    head: EndConfig | None = None
    middle: Annotated[MiddleConfig | None, BeforeValidator(lambda value: value or {})] = None
    tail: EndConfig | None = None


class SidesConfig(ConfigSection):
    previous: SideConfig | None = None
    next: SideConfig | None = None


class GatherConfig(OperationConfig):
    content_key: Name
    doc_id_key: Name
    order_key: Name
    peripheral_chunks: SidesConfig | None = None
    doc_header_key: Name | None = None
    main_chunk_start: str = "--- Begin Main Chunk ---"
    main_chunk_end: str = "--- End Main Chunk ---"


class CodeConfig(OperationConfig):
    code: str
    limit: Count | None = None


class CodeMapConfig(CodeConfig):
    drop_keys: Names = []


class CodeReduceConfig(CodeConfig):
    reduce_key: Annotated[Names, Field(min_length=1)] = ["_all"]
    pass_through: bool = False


# The rest of a pipeline


class DatasetConfig(ConfigSection):
    type: Literal["file", "memory"]
    path: Any
    source: Literal["local"] = "local"
    parsing: list[dict[str, Any]] = []


class ParsingToolConfig(ConfigSection):
    name: Name
    function_code: str


class PhrasesConfig(ConfigSection):
    index_phrase: str | None = None
    query_phrase: str | None = None


class EmbeddedPhrasesConfig(PhrasesConfig):
    model: Name | None = None


class QueryConfig(ConfigSection):
    mode: Literal["fts", "embedding", "hybrid"] | None = None
    top_k: Count = 5


class RetrieverConfig(ConfigSection):
    ignored = ("index_dir",)
    type: Literal["lancedb"]
    dataset: Name
    index_types: Annotated[list[Literal["fts", "embedding", "hybrid"]], Field(min_length=1)]
    build_index: Literal["if_missing", "always"] = "always"
    fts: PhrasesConfig | None = None
    embedding: EmbeddedPhrasesConfig | None = None
    query: QueryConfig | None = None


class SystemPromptConfig(ConfigSection):
    persona: str | None = None
    dataset_description: str | None = None


class RateLimitConfig(ConfigSection):
    count: Annotated[float, Field(gt=0)]
    per: Annotated[float, Field(gt=0)] = 1
    unit: str = "second"


class FallbackConfig(ConfigSection):
    model_name: Name
    litellm_params: dict[str, Any] = {}


Fallbacks = list[
    Annotated[
        FallbackConfig,
        BeforeValidator(lambda value: {"model_name": value} if isinstance(value, str) else value),
    ]
]


class StepConfig(ConfigSection):
    name: Name
    input: Name | None = None
    operations: list[Any] = []


class DestinationConfig(ConfigSection):
    ignored = ("intermediate_dir",)
    type: Literal["file"] = "file"
    path: Name | None = None


class StepsConfig(ConfigSection):
    steps: Annotated[list[StepConfig], Field(min_length=1)]
    output: dict[str, Any] = {}


class PipelineConfig(ConfigSection):
    ignored = ("optimizer_config", "plan_rewrites", "interactive_ui")
    datasets: dict[str, DatasetConfig] = {}
    operations: list[dict[str, Any]] = []
    pipeline: StepsConfig
    retrievers: dict[str, dict[str, Any]] = {}
    parsing_tools: list[ParsingToolConfig] = []
    default_model: Name | None = None
    default_lm_api_base: Name | None = None
    default_embedding_api_base: Name | None = None
    fallback_models: Fallbacks = []
    fallback_embedding_models: Fallbacks = []
    bypass_cache: bool = False
    system_prompt: SystemPromptConfig | None = None
    rate_limits: dict[Literal["llm_call", "llm_tokens", "embedding_call"], list[RateLimitConfig]] = {}


def load(path: str) -> tuple[Any, ConfigLocation]:
    """Return a YAML file's content, and a location that knows the line of each setting."""
    nearby = os.path.relpath(path)
    location = ConfigLocation(path if nearby.startswith("..") else nearby)
    try:
        loader = yaml.SafeLoader(File(path).text)
        root = loader.get_single_node()
        if root is None:
            raise location.error("the file is empty")
        location = ConfigLocation(location.file, dict(_lines(root, (), location, set())))
        return loader.construct_document(root), location
    except OSError as error:
        raise MrtreeError(location.message(f"cannot be read: {error.strerror}")) from None
    except CallError:
        raise location.error("not UTF-8") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = ConfigLocation(f"{location.file}:{mark.line + 1}" if mark else location.file)
        raise where.error(f"not YAML: {', '.join(filter(None, [error.context, error.problem]))}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise location.error(f"not YAML: {error}") from None


def _lines(
    node: yaml.Node, path: KeyPath, location: ConfigLocation, seen: set[int]
) -> Iterator[tuple[KeyPath, int]]:
    """Yield the line of each setting. Raises on a repeated key, of which YAML would keep the last."""
    if id(node) in seen or isinstance(node.value, str):  # an alias has its lines where it was defined
        return
    seen.add(id(node))
    keys = set()
    for at, child in enumerate(node.value):
        marked, value = child if isinstance(child, tuple) else (child, child)
        key, line = str(marked.value) if isinstance(child, tuple) else at, marked.start_mark.line + 1
        if key in keys:
            raise ConfigLocation(f"{location.file}:{line}").error(f"{key} is given twice")
        keys.add(key)
        yield (*path, key), line
        yield from _lines(value, (*path, key), location, seen)
