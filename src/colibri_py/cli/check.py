"""`colibri check`: whether a model's files are all there."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from colibri_py.cli.options import model_argument, setting_option
from colibri_py.cli.terminal import progress_bar, show
from colibri_py.errors import CheckpointError
from colibri_py.files import expand_folder

if TYPE_CHECKING:
    from colibri_py._native import File


@click.command()
@model_argument()
@click.option("--deep", is_flag=True, help="Read every shard, and compare checksums and copies.")
@setting_option("dirs")
def check(source: str, deep: bool, dirs: Sequence[str]) -> None:
    """Name each missing or short shard, and each missing tensor.

    MODEL is a folder, a GGUF file, or a Hugging Face id in the cache: nothing is downloaded. The
    exit status is 1 if anything is wrong.
    """
    from colibri_py.hub.locate import locate_offline, locate_share
    from colibri_py.memory.budget import size_text
    from colibri_py.weights.share import require_whole

    gc.disable()  # it would go through a large model's tensors again and again, for nothing
    folder = locate_share(source, dirs) or locate_offline(source)
    require_whole(folder)
    problems, files = _inspect(folder, [expand_folder(other) for other in dirs])
    if deep:
        problems += _read_through(files)
    if problems:
        show("\n".join([*problems, f"FAILED: {folder} is incomplete or damaged"]))
        click.get_current_context().exit(1)
    size = size_text(sum(file.stat().st_size for file in files))
    show(f"PASSED: {folder} has every tensor that it needs, in {size} of shards")


def _inspect(folder: Path, dirs: Sequence[Path]) -> tuple[list[str], list[Path]]:
    """What is wrong, and the shards and copies that are there."""
    from colibri_py.memory.footprint import Footprint
    from colibri_py.models.families import build, family_of
    from colibri_py.weights.config import Config, names_gguf
    from colibri_py.weights.layouts import AS_STORED
    from colibri_py.weights.problems import tensor_problems
    from colibri_py.weights.sources.opening import open_source, weight_files

    if not names_gguf(folder):  # A GGUF's config is in the files that may be damaged.
        family_of(Config.read(folder))
    try:
        source = open_source(folder, dirs)
    except CheckpointError as error:
        try:
            copies = weight_files(folder, dirs)
        except CheckpointError:
            if not names_gguf(folder):
                raise
            copies = []
        return [str(error)], [path for paths in copies for path in paths if path.is_file()]
    model = build(source)
    if not (problems := tensor_problems(model.manifest, source)):
        Footprint(model, source, AS_STORED, context=1)  # records a pass, to check its sizes
    return problems, [file.path for files in source.files for file in files]


def _read_through(files: Sequence[Path]) -> list[str]:
    """Hold each file to the checksums that it has, and each copy to its shard's first."""
    from colibri_py.runtime.machine import default_threads
    from colibri_py.weights.checksums import block_scan, recorded_sha256, run_scans, sha256_scan
    from colibri_py.weights.sources.copies import check_copy, compare_copies
    from colibri_py.weights.sources.gguf.header import is_gguf, read_header

    # A copy has no record of its own, and is held to that of the shard with its name.
    recorded = {file.name: digest for file in reversed(files) if (digest := recorded_sha256(file))}
    opened = _with_sound_headers(files)
    scans = [sha256_scan(file, recorded[file.name]) for file in files if file.name in recorded]
    scans += [
        block_scan(file) for file in opened if file.checked_bytes and file.path.name not in recorded
    ]
    with progress_bar("Comparing checksums") as progress:
        problems = run_scans(scans, default_threads(), progress)
    matched, unknown = len(scans) - len(problems), len(files) - len(scans)
    show(f"checksums: {matched} match, {len(problems)} do not, {unknown} unknown")

    firsts = {file.path.name: file for file in reversed(opened)}
    pairs = []
    for file in opened:
        if (first := firsts[file.path.name]) is not file and file.path.name not in recorded:
            with suppress(CheckpointError):  # reported already
                check_copy(
                    first, file, read_header(first.path).size if is_gguf(first.path) else None
                )
                pairs.append((first, file))
    if pairs:
        with progress_bar("Comparing copies") as progress:
            problems += compare_copies(pairs, progress)
    return problems


def _with_sound_headers(paths: Sequence[Path]) -> list["File"]:
    from colibri_py._native import File
    from colibri_py.weights.sources.gguf.header import is_gguf, read_header
    from colibri_py.weights.sources.safetensors import read_tensors

    opened = []
    for path in paths:
        with suppress(CheckpointError):  # reported already
            file = File(path)
            if is_gguf(path):
                read_header(path)
            else:
                read_tensors(file)
            opened.append(file)
    return opened
