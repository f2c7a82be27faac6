"""The optional packages of model jobs. A missing one is named with its install command."""

from importlib.util import find_spec

from mrtree.errors import MrtreeError

_MODULES = {
    "llm": (
        *("httpx2", "openai", "jinja2", "yaml", "pydantic", "dotenv", "jsonschema", "simsimd"),
        *("pypdfium2", "mammoth", "markdownify", "pptx", "python_calamine", "striprtf"),
    ),
    "local": ("xllamacpp", "onnxruntime", "tokenizers", "huggingface_hub"),
    "litellm": ("litellm",),
    "cluster": ("scipy",),
    "parquet": ("pyarrow",),
}


def has(extra: str) -> bool:
    """This imports nothing."""
    return all(map(find_spec, _MODULES[extra]))


def need(extra: str, purpose: str) -> None:
    if not has(extra):
        raise MrtreeError(f"{purpose} needs the {extra} extra: pip install 'mrtree[{extra}]'")
