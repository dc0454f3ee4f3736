"""The sampling that a model's makers recommend."""

from pathlib import Path

from colibri_py.errors import CheckpointError, InputError
from colibri_py.files import is_present, read_json
from colibri_py.options import Sampling, SamplingOptions, options_of

_KEYS = [name for name, option in options_of(Sampling).items() if option.from_model]


def model_sampling(folder: Path) -> SamplingOptions:
    """The values in generation_config.json, if it turns sampling on."""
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
