"""`colibri plan`: what a model would need here, and how fast it would run."""

import json
from itertools import chain
from typing import Any

import click

from colibri_py.cli.options import json_option, load_options, model_argument
from colibri_py.cli.terminal import show
from colibri_py.cli.usage import warn_unused
from colibri_py.options import Settings
from colibri_py.tools.columns import columns

_Row = tuple[str, str, str]  # a label, a figure and a remark

_CONTEXT_BOUNDS = {
    "asked": "as asked",
    "model": "the model's limit",
    "budget": "the most that the budget holds",
}


@click.command()
@model_argument()
@load_options
@json_option
def plan(source: str, settings: Settings, as_json: bool) -> None:
    """Show what goes where, and estimate the speed.

    MODEL is a folder, which needs only config.json, or a Hugging Face id, of which only the config
    is fetched. --ram and --vram may be more than this machine has.
    """
    from colibri_py.hub.locate import locate_config
    from colibri_py.tools.forecast.report import forecast

    warn_unused(["cache_dir"], "on a plan, which prepares no weights")
    report = forecast(locate_config(source), settings)
    show(json.dumps(report) if as_json else _as_text(source, report))


def _as_text(source: str, report: dict[str, Any]) -> str:
    place = "a card that is not here" if report["assumed_card"] else report["backend"]
    title = f"{source} at {report['plan']['bits']} bits on {place}"
    lines = [title + (f" ({report['remark']})" if report["remark"] else "")]
    if report["from_config_alone"]:
        lines.append("The weights are absent or incomplete, so sizes follow from the config.")
    sections = {
        "Memory": _memory_rows(report["plan"]),
        "RAM behind the card": _host_rows(report["host"]),
        "Disk": _disk_rows(report["disk"]),
        "Measured here": _measured_rows(report["measured"], report["assumed_card"]),
        "Estimate for decoding": _estimate_rows(report["estimate"]),
    }
    aligned = iter(columns(chain(*sections.values()), "<><"))  # as one table, so that all line up
    for heading, rows in sections.items():
        if rows:
            lines += ["", heading, *(f"  {next(aligned)}" for _ in rows)]
    if wired := report["wired_limit"]:
        lines += [
            "",
            "macOS lets the GPU keep less than is free. Until the next restart, this gives the "
            f"model {_size(wired['gain_bytes'])} more:",
            f"  sudo sysctl iogpu.wired_limit_mb={wired['mb']}",
        ]
    return "\n".join(lines)


def _memory_rows(plan: dict[str, Any]) -> list[_Row]:
    rows = [("trunk", _size(plan["resident_trunk_bytes"]), "all of it")]
    if plan["streamed_layers"]:
        streamed = f"for {plan['streamed_layers']} layers ({_size(plan['streamed_trunk_bytes'])})"
        rows = [
            ("trunk", _size(plan["resident_trunk_bytes"]), f"of {_size(plan['trunk_bytes'])}"),
            (
                "trunk buffers",
                _size(plan["trunk_buffer_bytes"]),
                f"{streamed} fetched for each token",
            ),
        ]
    experts = "all of them"
    if plan["cache_slots"] is not None:
        experts = f"of {_size(plan['expert_bytes'])}, in {plan['cache_slots']:,} slots"
    context = f"for a context of {plan['context']:,}, {_CONTEXT_BOUNDS[plan['context_bound']]}"
    chunk = f"for a chunk of {plan['chunk']:,}"
    return [
        *rows,
        ("experts", _size(plan["held_expert_bytes"]), experts),
        (
            "state",
            _size(plan["first_state_bytes"]),
            f"up to {_size(plan['state_bytes'])} {context}",
        ),
        (
            "scratch",
            _size(plan["first_scratch_bytes"]),
            f"up to {_size(plan['scratch_bytes'])} {chunk}",
        ),
    ]


def _host_rows(host: dict[str, Any]) -> list[_Row]:
    rows = []
    if host["layers"]:
        rows.append(("trunk", _size(host["trunk_bytes"]), f"{host['layers']} of those layers"))
    if host["held_expert_bytes"]:
        slots = host["cache_slots"]
        experts = "all of them" if slots is None else f"in {slots:,} slots"
        rows.append(("experts", _size(host["held_expert_bytes"]), experts))
    return rows


def _disk_rows(disk: dict[str, Any]) -> list[_Row]:
    return [
        ("model", _size(disk["model_bytes"]), ""),
        ("to download", _size(disk["download_bytes"]), ""),
        ("prepared weights", _size(disk["prepared_bytes"]), "in the cache folder"),
    ]


def _measured_rows(measured: dict[str, Any], assumed_card: bool) -> list[_Row]:
    product, assumed = "weights times one row", "assumed, not measured"
    speeds = [
        ("memory", measured["memory_bytes_s"], assumed if assumed_card else product),
        ("bus", measured["bus_bytes_s"], assumed if assumed_card else "to the card"),
        ("RAM", measured["host_memory_bytes_s"], f"{product}, on the CPU"),
    ]
    rows = [(label, f"{_size(speed)}/s", remark) for label, speed, remark in speeds if speed]
    if drive := measured["drive"]:
        how = "unbuffered" if drive["unbuffered"] else "buffered, so perhaps too high"
        rows.append(("drive", f"{_size(drive['bytes_s'])}/s", f"{how}, on {drive['measured_on']}"))
    return rows


def _estimate_rows(estimate: dict[str, Any]) -> list[_Row]:
    from_host = estimate["host_bytes_per_token"]
    return [
        ("expert hits", f"{estimate['expert_hit_rate']:.0%}", ""),
        ("from disk", _size(estimate["disk_bytes_per_token"]), "a token"),
        *([("from RAM", _size(from_host), "a token")] if from_host else []),
        ("from memory", _size(estimate["memory_bytes_per_token"]), "a token"),
        ("speed", f"{estimate['tok_s']:,.2f} tok/s", f"bound by {estimate['bound']}"),
    ]


def _size(size: float) -> str:
    from colibri_py.memory.budget import size_text

    return size_text(size) if size else "nothing"
