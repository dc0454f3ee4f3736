"""The sampling that a model's makers recommend."""

from pathlib import Path
from typing import Any

from colibri_py.errors import CheckpointError, InputError
from colibri_py.files import is_present, read_json
from colibri_py.options import Sampling, SamplingOptions, options_of
from colibri_py.weights.sources.gguf.header import is_gguf, read_header

_KEYS = [name for name, option in options_of(Sampling).items() if option.from_model]
_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def model_sampling(folder: Path) -> SamplingOptions:
    """A GGUF file's values, or those in generation_config.json if it turns sampling on."""
    if is_gguf(folder):
        path, settings = folder, _gguf_settings(folder)
    else:
        path = folder / "generation_config.json"
        settings = read_json(path) if is_present(path) else {}
        if not settings.get("do_sample"):
            return {}
    given = {key: settings[key] for key in _KEYS if settings.get(key) is not None}
    if isinstance(top_k := given.get("top_k"), float) and top_k.is_integer():
        given["top_k"] = int(top_k)
    if given.get("top_k") == -1:  # how files written for vLLM say "off"
        given["top_k"] = 0
    try:
        Sampling(**given)
    except InputError as error:
        raise CheckpointError(f"{path}: {error}") from None
    return given


def _gguf_settings(path: Path) -> dict[str, Any]:
    metadata = read_header(path).metadata
    settings = {}
    for key in _KEYS:
        value = metadata.get(f"general.sampling.{_GGUF_NAMES.get(key, key)}")
        # As a float32, 0.95 has become 0.949999988.
        settings[key] = float(f"{value:.6g}") if isinstance(value, float) else value
    return settings
