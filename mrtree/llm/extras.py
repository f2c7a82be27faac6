"""Checks that an optional extra is installed, and names its install command if it is not."""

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
    """Tell whether an extra is installed, without importing it."""
    return all(map(find_spec, _MODULES[extra]))


def need(extra: str, purpose: str) -> None:
    """Raise unless an extra is installed. `purpose` is what the message says needs it."""
    if not has(extra):
        raise MrtreeError(f"{purpose} needs the {extra} extra: pip install 'mrtree[{extra}]'")
