"""Find a model, and refuse what its small files can show before its weights are downloaded."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal

from colibri_py.errors import CheckpointError, InputError
from colibri_py.files import Folder, read_json_table
from colibri_py.hub.locate import locate, locate_share
from colibri_py.memory.footprint import Footprint
from colibri_py.memory.planner import context_limit
from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.families import build, family_of
from colibri_py.models.stop_ids import stop_ids
from colibri_py.options import Settings
from colibri_py.text import ChatRequest, Tokenizer, load_chat_format, load_tokenizer
from colibri_py.text.generation_config import model_sampling
from colibri_py.weights.config import Config, names_gguf
from colibri_py.weights.layouts import AS_STORED
from colibri_py.weights.manifest import Manifest
from colibri_py.weights.matrices import Part
from colibri_py.weights.sources.config_only import ConfigSource
from colibri_py.weights.sources.folder import converted_bits
from colibri_py.weights.sources.mlx.names import array_place, matrix_place, parted
from colibri_py.weights.sources.opening import open_source
from colibri_py.weights.sources.shards import INDEX_FILE, text_name

# Each of the last three needs what the one before it does, and more.
Use = Literal["conversion", "weights", "text", "chat"]


def locate_for(
    use: Use, model: Folder, settings: Settings, *, yes: bool, or_share: bool = False
) -> Path:
    """As `locate`, but no shard is fetched for a model that could not be used in this way.

    Args:
        or_share: A share that was pulled will do, since a cluster may have the rest.
    """
    if or_share and (share := locate_share(model, settings.dirs)):
        return share
    return locate(model, settings.dirs, yes=yes, check=partial(_check, use, settings))


def check_same_vocabulary(model: Path, tokenizer: Tokenizer | None, draft: Path) -> None:
    """The ids that only pad an output head do not count, where a tokenizer says which they are."""
    refusal = f"the draft model {draft} must have the vocabulary of {model}, but"
    other = load_tokenizer(draft)
    if tokenizer and other:
        for token in range(max(tokenizer.vocab_size, other.vocab_size)):
            ours, theirs = (_spelling(each, token) for each in (tokenizer, other))
            if ours != theirs:
                raise InputError(
                    f"{refusal} its token {token} is {_shown(theirs)}, and not {_shown(ours)}"
                )
    elif tokenizer or other:
        raise InputError(f"{refusal} {draft if tokenizer else model} has no tokenizer to show that")
    elif (size := _vocab_size(draft)) != (wanted := _vocab_size(model)):
        raise InputError(f"{refusal} it has {size:,} tokens, and not {wanted:,}")


def _spelling(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.token_bytes(token) if token < tokenizer.vocab_size else b""


def _shown(spelling: bytes) -> str:
    return repr(spelling[:100].decode(errors="backslashreplace")) if spelling else "missing"


def _vocab_size(model: Path) -> int:
    config = Config.read(model)
    return int(family_of(config).schema.of(config).vocab_size)


def refuse_converting_gguf(model: Path, called: object) -> None:
    if names_gguf(model):
        raise InputError(
            f"{called} is in the GGUF format, which runs as it is and cannot be converted: "
            "convert takes a folder of safetensors"
        )


def _check(use: Use, settings: Settings, folder: Path) -> None:
    """For a GGUF model, `folder` is its first part, and only the headers may be read."""
    if use == "conversion":
        refuse_converting_gguf(folder, "this model")
    config = Config.read(folder)
    family = family_of(config)
    converted_bits(config, settings.bits)
    stop_ids(folder)
    listed = _listed_tensors(folder)
    source = open_source(folder) if names_gguf(folder) else ConfigSource(config, listed)
    model = build(source)
    Footprint(model, source, AS_STORED, context=1)
    context_limit(model, config, settings.ctx)
    if listed is not None:
        for part in _matrices(model.manifest):
            if listed.isdisjoint(_possible_names(part)) and not matrix_place(listed, part):
                raise CheckpointError(f"{folder / INDEX_FILE} has no tensor {part.name}.weight")
        for array in model.manifest.arrays():
            for name, *_ in parted(listed, array):
                if array_place(listed, name).name not in listed:
                    raise CheckpointError(f"{folder / INDEX_FILE} has no tensor {name}")
    if use in ("text", "chat"):
        _check_text(use, folder, family.chat)


def _check_text(use: Use, folder: Path, chat_facts: ChatFacts) -> None:
    model_sampling(folder)
    tokenizer = load_tokenizer(folder)
    chat_format = load_chat_format(folder, chat_facts, tokenizer) if tokenizer else None
    if use == "chat":
        if chat_format is None:
            lacking = "chat format" if tokenizer else "tokenizer"
            raise InputError(f"a chat needs a {lacking}, and {folder} has none")
        chat_format.render(ChatRequest([{"role": "user", "content": "?"}]))


def _listed_tensors(folder: Path) -> set[str] | None:
    """`locate` has already read the index for the names of its shards, so it is valid."""
    if not (folder / INDEX_FILE).exists():
        return None
    names = read_json_table(folder / INDEX_FILE)["weight_map"]
    return set(map(text_name, names))


def _matrices(manifest: Manifest) -> Iterator[Part]:
    """Of each layer's experts only the first, since pruning may have left fewer than it says."""
    for part, _ in manifest.stored_parts():
        yield part
    for experts in manifest.experts:
        yield from experts.parts(0)


def _possible_names(part: Part) -> set[str]:
    merged = f"{part.name.rpartition('.')[0]}.merged_weight"
    return {f"{part.name}.weight", f"{part.name}.weight_packed", part.own_tensor, merged}
