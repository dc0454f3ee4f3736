"""`colibri pull`, `list` and `rm`: the models that this machine keeps."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from colibri_py.cli.options import json_option, model_argument, setting_option, yes_option
from colibri_py.cli.terminal import note, printable, show
from colibri_py.cli.usage import as_usage_error, warn_unused
from colibri_py.errors import InputError
from colibri_py.files import expand_folder
from colibri_py.options import Settings
from colibri_py.tools.columns import columns

if TYPE_CHECKING:
    from colibri_py.hub.names import HubName
    from colibri_py.hub.stored import Stored

_STATES = {
    "ready": "ready",
    "incomplete": "incomplete: `colibri pull` fetches the rest",
    "folder": "your own folder",
    "gone": "its folder is gone",
}


@click.command()
@click.argument("hub_id", metavar="ID")
@setting_option("dirs", help="A folder with shards that need no download. May be repeated.")
@click.option(
    "--share",
    "shares",
    metavar="K/N",
    multiple=True,
    help="Fetch only what machine K of a cluster of N needs. May be repeated, or be a span: 2-3/4.",
)
@yes_option
def pull(hub_id: str, dirs: tuple[str, ...], shares: tuple[str, ...], yes: bool) -> None:
    """Download a model, and print where it is.

    ID is a Hugging Face id: owner/name, or owner/name:Q4_K_M for one GGUF quantization. Only what
    a run needs is fetched. If the command is interrupted, run it again to go on from there.
    """
    from colibri_py.engine.preflight import locate_for
    from colibri_py.hub.names import hub_name, local_model
    from colibri_py.models.families import family_of
    from colibri_py.weights.config import Config

    if not (name := hub_name(hub_id)):
        is_folder = (hub_id and expand_folder(hub_id).is_dir()) or local_model(hub_id).is_dir()
        kind = "folder" if is_folder else "file"
        raise click.UsageError(f"{hub_id} is a {kind} here, so a run needs no download")
    if shares:
        _pull_share(name, shares, yes)
        return
    folder = locate_for("text", hub_id, Settings(dirs=dirs), yes=yes)
    family_of(Config.read(folder))  # another program may have downloaded it
    note(f"{hub_id} is ready to run")
    show(str(folder))


def _pull_share(name: HubName, spellings: tuple[str, ...], yes: bool) -> None:
    from colibri_py.hub.share import pull_share
    from colibri_py.weights.share import Marker, parse_shares

    with as_usage_error():
        shares = parse_shares(spellings)
    warn_unused(["dirs"], "on a share, which lies in one folder")
    folder = pull_share(name, shares, yes=yes)
    if marker := Marker.read(folder):
        note(f"{marker.name} of {name} is ready for `colibri cluster`")
    else:
        note(f"all of {name} is here already, and serves as any share")
    show(str(folder))


@click.command("list")
@setting_option("dirs")
@setting_option("cache_dir")
@json_option
def list_models(dirs: tuple[str, ...], cache_dir: str | None, as_json: bool) -> None:
    """Show the models that are downloaded or prepared, with their sizes."""
    from colibri_py.hub.stored import stored_models

    folders = Settings(dirs=dirs).shard_folders
    models = [
        {
            "name": model.name,
            "state": model.state(folders),
            "share": _share(model),
            "folder": str(model.download or model.name),
            "download_bytes": model.download_bytes,
            "prepared_bytes": model.prepared_bytes,
            "prepared": [
                {"path": str(file.path), "bits": file.bits, "bytes": file.size}
                for file in model.prepared
            ],
        }
        for model in stored_models(cache_dir)
    ]
    if as_json:
        click.echo(json.dumps({"models": models}))
    elif models:
        rows = [("MODEL", "DOWNLOAD", "PREPARED", "BITS", "STATE"), *map(_row, models)]
        show("\n".join(columns(rows, "<>><<")))
    else:
        note("There are no models yet: `colibri pull ID` downloads one.")


@click.command()
@model_argument()
@click.option("--prepared", is_flag=True, help="Keep the download, and remove only these weights.")
@setting_option("cache_dir")
@click.option("-y", "--yes", is_flag=True, help="Remove without asking.")
def rm(source: str, prepared: bool, cache_dir: str | None, yes: bool) -> None:
    """Remove a model's download and prepared weights.

    MODEL is a name that `colibri list` shows. An id without a quantization takes all of them with
    it. Files of your own are never touched: only the weights prepared from them are removed.
    """
    from colibri_py.hub.stored import find_stored, remove

    model = find_stored(source, cache_dir)
    if prepared or model.download is None:
        model = replace(model, download=None)
        if not model.prepared:
            raise InputError(f"{model.name} has no prepared weights, so nothing was removed")
    size = _size(model.download_bytes + model.prepared_bytes, "nothing")
    click.echo(printable(_to_be_removed(model)), err=True)
    if not yes:
        _ask(f"Remove {size}?")
    remove(model)
    note(f"Removed {size}.")


def _share(model: Stored) -> dict[str, list[str]] | None:
    from colibri_py.weights.share import spell_shares

    if not (marker := model.share):
        return None
    return {"held": spell_shares(marker.held), "pending": spell_shares(marker.pending)}


def _state(model: dict[str, Any]) -> str:
    if os.path.isfile(model["name"]):  # noqa: PTH113
        return "your own file"
    if not (share := model["share"]):
        return _STATES[model["state"]]
    parts = ["ready"] if model["state"] == "ready" else []
    if share["held"]:
        parts.append(f"share {' and '.join(share['held'])}")
    if options := " ".join(f"--share {one}" for one in share["pending"]):
        parts.append(f"incomplete: `colibri pull {options}` fetches the rest")
    return "; ".join(parts)


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    bits = sorted({file["bits"] for file in model["prepared"]})
    return (
        printable(model["name"]),
        _size(model["download_bytes"]),
        _size(model["prepared_bytes"]),
        ", ".join(map(str, bits)) or "-",
        _state(model),
    )


def _to_be_removed(model: Stored) -> str:
    from colibri_py.hub.gguf_cache import stored_copies

    rows = [(_size(f.size), f"prepared at {f.bits} bits", str(f.path)) for f in model.prepared]
    if model.download is None:
        ending = f"The files of {model.name} stay as they are."
    else:
        what = "a link, but not its target" if model.download.is_symlink() else "the download"
        place = model.copies[0].paths[0] if model.copies else model.download
        if model.copies:
            what = f"the download of {model.copies[0].quantization.name}"
        elif not model.download.is_symlink() and (copies := stored_copies(model.name)):
            what += f", with {', '.join(sorted({copy.quantization.name for copy in copies}))}"
        if model.share and not model.download.is_symlink():
            what += f", with {model.share.name}"
        rows.insert(0, (_size(model.download_bytes), what, str(place)))
        ending = "Other programs that use the Hugging Face cache lose the download too."
    return "\n".join(["This removes:", *(f"  {row}" for row in columns(rows, "><<")), ending])


def _ask(question: str) -> None:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise InputError("there is no terminal to ask on, so nothing was removed: give --yes")
    if not click.confirm(question, err=True):
        raise InputError("nothing was removed")


def _size(size: int, zero: str = "-") -> str:
    from colibri_py.memory.budget import size_text

    return size_text(size) if size else zero
