"""From a model's settings to the places that its prompts resume from."""

import hashlib
from pathlib import Path

from colibri_py.engine import Engine
from colibri_py.errors import CheckpointError
from colibri_py.files import expand_folder
from colibri_py.generate.prefixes import Prefixes
from colibri_py.memory.budget import GB
from colibri_py.options import DEFAULT_STATE_SIZE, Settings
from colibri_py.state.folder import SnapshotFolder, make_folder
from colibri_py.weights.pieces import QUANTIZER_VERSION
from colibri_py.weights.sources.open_files import FileStamp, file_stamp
from colibri_py.weights.sources.opening import weight_files


def prepare_state_dir(model: Path, settings: Settings) -> None:
    """Refuses a bad folder before the weights are loaded."""
    if settings.state_dir is not None:
        make_folder(expand_folder(settings.state_dir), model)


def model_stamps(model: Path, settings: Settings) -> list[FileStamp]:
    """What state files know a model's files by. Take them before the model is loaded."""
    if settings.state_dir is None:
        return []
    shards = weight_files(model, settings.shard_folders)
    files = [model / "config.json", *(path for path, *_ in shards)]
    return sorted(file_stamp(path.resolve()) for path in files if path.exists())


def open_prefixes(
    engine: Engine, model: Path, settings: Settings, stamps: list[FileStamp]
) -> Prefixes | None:
    if not settings.reuse:
        return None
    if settings.state_dir is None:
        return Prefixes(engine, None)
    if changed := set(stamps).symmetric_difference(model_stamps(model, settings)):
        raise CheckpointError(f"{min(changed)[0]} of {model} changed while it was being loaded")
    origin: tuple[object, ...] = stamps, engine.bits, QUANTIZER_VERSION, settings.exact
    if settings.page_bits == 8:  # The others follow from `exact`, and keep their stored identity.
        origin += (settings.page_bits,)
    identity = hashlib.sha256(ascii(origin).encode()).digest()
    size = DEFAULT_STATE_SIZE if settings.state_size is None else settings.state_size
    folder = expand_folder(settings.state_dir).absolute()
    return Prefixes(engine, SnapshotFolder(folder, identity, int(size * GB), engine.context))
