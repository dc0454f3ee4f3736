"""`colibri plan`: what a model would need on a machine, and how fast it would run."""

import json
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any

import click

from colibri_py.cli.options import Decorator, json_option, model_argument, plan_options
from colibri_py.cli.terminal import show
from colibri_py.cli.usage import as_usage_error, warn_unused
from colibri_py.options import MOST_GIGABYTES, Settings
from colibri_py.tools.columns import columns

_Row = tuple[str, str, str]  # a label, a figure and a remark

_CONTEXT_BOUNDS = {
    "asked": "as asked",
    "model": "the model's limit",
    "budget": "the most that the budget holds",
}
_PARTS = {"ram": "RAM", "vram": "VRAM", "bus": "bus", "drive": "drive"}
_BOTTLENECKS = {
    "ram": "reading weights from RAM",
    "vram": "reading weights from the card's memory",
    "bus": "sending weights to the card",
    "drive": "reading weights that do not fit in memory",
}
_KINDS = {
    "cpu": "a CPU",
    "card": "a PC with a card",
    "mac": "a Mac",
    "integrated": "a PC with an integrated GPU",
}
_LEAST_FIGURE = 0.001
_MOST_MACHINES = 256


def _check_figures(ctx: click.Context, option: click.Parameter, value: Any) -> Any:
    for figure in value if isinstance(value, tuple) else [value]:
        if figure is not None and not _LEAST_FIGURE <= figure <= MOST_GIGABYTES:
            raise click.BadParameter(
                f"it must be from {_LEAST_FIGURE} to {MOST_GIGABYTES:,.0f}, got {figure:g}"
            )
    return value


def _figure(*names: str, unit: str, **attributes: Any) -> Decorator:
    return click.option(*names, type=float, metavar=unit, callback=_check_figures, **attributes)


@click.command()
@model_argument()
@_figure("--total-ram", unit="GB", help="Plan for another machine, with this much RAM.")
@_figure("--total-vram", unit="GB", help="That machine has a card with this much memory.")
@click.option("--mac", is_flag=True, help="That machine is a Mac, whose GPU shares its RAM.")
@_figure("--ram-speed", unit="GB/S", help="The bandwidth of the RAM.")
@_figure("--vram-speed", unit="GB/S", help="The bandwidth of the card's memory.")
@_figure("--bus-speed", unit="GB/S", help="The bandwidth from RAM to the card.")
@_figure(
    "--drive-speed",
    "drive_speeds",
    unit="GB/S",
    multiple=True,
    help="How fast a drive reads. Repeat it for each drive that holds a copy of the model.",
)
@click.option(
    "--machines",
    type=click.IntRange(1, _MOST_MACHINES),
    metavar="N",
    help="Also estimate a cluster of this many such machines.",
)
@_figure(
    "--link-speed",
    unit="GB/S",
    default=1.1,
    help="What the cluster's network carries. By default 1.1, as for 10 GbE.",
)
@_figure(
    "--link-delay",
    unit="MS",
    default=1.0,
    help="What a layer's call to another machine and its reply take. By default 1.",
)
@plan_options
@json_option
def plan(
    source: str,
    settings: Settings,
    as_json: bool,
    machines: int | None,
    link_speed: float,
    link_delay: float,
    **figures: Any,
) -> None:
    """Show what goes where, and estimate the speed.

    MODEL is a folder, which needs only config.json, a GGUF file, or a Hugging Face id, of which no
    weights are fetched. With --total-ram, or with --ram and a speed, the plan is for another
    machine, and nothing is measured.
    """
    from colibri_py.hub.locate import preview
    from colibri_py.memory.budget import GB
    from colibri_py.tools.forecast.cluster import Cluster
    from colibri_py.tools.forecast.machine import Given, other_machine
    from colibri_py.tools.forecast.report import forecast

    given = Given(**figures)
    with as_usage_error():
        other_machine(given, settings)
    warn_unused(["cache_dir"], "on a plan, which prepares no weights")
    cluster = Cluster(machines, link_speed * GB, link_delay / 1000) if machines else None
    if not cluster:
        warn_unused(["link_speed", "link_delay"], "without --machines")
    with ExitStack() as previews:
        model = previews.enter_context(preview(source, settings.dirs))
        draft = previews.enter_context(preview(settings.draft)).path if settings.draft else None
        report = forecast(
            model.path, replace(settings, cache_dir=None, draft=draft), given, cluster
        )
    if model.download_bytes and not report["machine"]:
        report["disk"]["download_bytes"] = model.download_bytes
    if "vram" not in report["origins"]:
        warn_unused(["vram_speed", "bus_speed"], "without a card")
    drives = len(given.drive_speeds)
    show(json.dumps(report) if as_json else _as_text(source, report, drives))


def _place(report: dict[str, Any]) -> str:
    if machine := report["machine"]:
        budgets = (f"--{name} {machine[name]:.4g}" for name in ("ram", "vram") if machine[name])
        return f"{_KINDS[machine['kind']]} that is not here, as with {' '.join(budgets)}"
    return "a card that is not here" if report["assumed_card"] else str(report["backend"])


def _as_text(source: str, report: dict[str, Any], drives: int) -> str:
    from colibri_py.memory.plan import precision_text

    precision = precision_text(report["plan"]["bits"], report["plan"]["quantized_types"])
    title = f"{source} at {precision} on {_place(report)}"
    lines = [title + (f" ({report['remark']})" if report["remark"] else "")]
    if report["from_config_alone"]:
        lines.append("The weights are absent or incomplete, so sizes follow from the config.")
    sections = {
        "Memory": _memory_rows(report["plan"]) + _drafter_rows(report["drafters"]),
        "RAM behind the card": _host_rows(report["host"]),
        "Disk": _disk_rows(report["disk"]),
        "Speeds": _speed_rows(report["measured"], report["origins"], drives),
        "Estimate for decoding": _estimate_rows(
            report["estimate"], report["bottleneck"], report["plan"]["expert_bytes"] > 0
        ),
        "What would help most": _upgrade_rows(report["upgrades"], report["estimate"]["tok_s"]),
    }
    aligned = iter(columns(chain(*sections.values()), "<><"))  # as one table, so that all line up
    for heading, rows in sections.items():
        if rows:
            lines += ["", heading, *(f"  {next(aligned)}" for _ in rows)]
    if report["cluster"]:
        lines += _cluster_lines(
            report["cluster"], report["estimate"]["tok_s"], report["plan"]["chunk"]
        )
    if drives > 1 and "drive" in report["origins"] and report["disk"]["prepared_bytes"]:
        lines += ["", "Prepared weights lie on one drive. `colibri convert` gives a model to copy."]
    if wired := report["wired_limit"]:
        lines += [
            "",
            "macOS lets the GPU keep less than is free. Until the next restart, this gives the "
            f"model {_size(wired['gain_bytes'])} more:",
            f"  sudo sysctl iogpu.wired_limit_mb={wired['mb']}",
        ]
    return "\n".join(lines)


def _cluster_lines(cluster: dict[str, Any], alone_tok_s: float, chunk: int) -> list[str]:
    machines, estimate = cluster["machines"], cluster["estimate"]
    count = len(machines)
    shares = [("share", "download", "prepared", "experts in memory", "")]
    for number, machine in enumerate(machines, 1):
        sizes = (_size(machine[f"{key}_bytes"]) for key in ("download", "prepared", "held_expert"))
        download, prepared, held = sizes
        remark = "and the trunk" if number == 1 else ""
        shares.append((f"{number}/{count}", download, prepared, held, remark))
    delay = f"and {cluster['delay_s'] * 1000:g} ms a layer"
    gain = f"{estimate['tok_s'] / alone_tok_s:.1f} times one machine's speed"
    rows = [
        ("link", f"{_size(cluster['link_bytes_s'])}/s", delay),
        ("expert hits", f"{estimate['expert_hit_rate']:.0%}", ""),
        ("decoding", _rate(estimate["tok_s"]), gain if count > 1 else ""),
    ]
    if bound := estimate["prefill_bound"]:
        remark = f"at most: what the {bound} allows in chunks of {chunk:,}, without computing"
        rows.append(("prefill", _rate(estimate["prefill_tok_s"]), remark))
    such = f"{count} such machines" if count > 1 else "1 such machine"
    return [
        *("", f"Shares of {such}"),
        *(f"  {line}" for line in columns(shares, "<>>><")),
        *("", f"Estimate for {such}"),
        *(f"  {line}" for line in columns(rows, "<><")),
    ]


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
    experts = "all of them" if plan["expert_bytes"] else "the model has none"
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


def _drafter_rows(drafters: dict[str, Any]) -> list[_Row]:
    rows = []
    if head := drafters["head"]:
        slots = head["cache_slots"]
        remark = "all of it" if slots is None else f"with {slots:,} slots for its experts"
        rows.append(("prediction head", _size(head["bytes"]), remark))
    if draft := drafters["draft"]:
        remark = f"with state for a context of {draft['context']:,}"
        rows.append(("draft model", _size(draft["bytes"]), remark))
    return rows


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


def _speed_rows(measured: dict[str, Any], origins: dict[str, str], drives: int) -> list[_Row]:
    drive = measured["drive"] or {}
    speeds = {
        "vram": measured["memory_bytes_s"],
        "ram": measured["host_memory_bytes_s" if "vram" in origins else "memory_bytes_s"],
        "bus": measured["bus_bytes_s"],
        "drive": drive.get("bytes_s"),
    }
    how = "unbuffered" if drive.get("unbuffered") else "buffered, so perhaps too high"
    methods = {"bus": "to the card", "drive": f"{how}, on {drive.get('measured_on')}"}
    rows = []
    for part, origin in origins.items():
        remark = origin
        if origin == "measured":
            remark += f": {methods.get(part, 'weights times one row')}"
        elif origin == "assumed":
            remark += f": --{part}-speed sets it"
        elif part == "drive" and drives > 1:
            remark += f": {drives} drives, each with a copy of the model"
        rows.append((_PARTS[part], f"{_size(speeds[part])}/s", remark))
    return rows


def _upgrade_rows(upgrades: list[dict[str, Any]], tok_s: float) -> list[_Row]:
    rows = []
    for upgrade in upgrades:
        part, _, speed = upgrade["twice"].partition("_")
        gain = f"{upgrade['tok_s'] / tok_s - 1:.0%} faster"
        rows.append((f"twice the {_PARTS[part]} {speed}".strip(), _rate(upgrade["tok_s"]), gain))
    return rows


def _rate(tok_s: float) -> str:
    return f"{tok_s:,.2f} tok/s" if tok_s >= 0.1 else f"{tok_s:.2g} tok/s"


def _estimate_rows(estimate: dict[str, Any], bottleneck: str, has_experts: bool) -> list[_Row]:
    from_host = estimate["host_bytes_per_token"]
    return [
        *([("expert hits", f"{estimate['expert_hit_rate']:.0%}", "")] if has_experts else []),
        ("from disk", _size(estimate["disk_bytes_per_token"]), "a token"),
        *([("from RAM", _size(from_host), "a token")] if from_host else []),
        ("from memory", _size(estimate["memory_bytes_per_token"]), "a token"),
        ("speed", _rate(estimate["tok_s"]), ""),
        ("bottleneck", _PARTS[bottleneck], _BOTTLENECKS[bottleneck]),
    ]


def _size(size: float) -> str:
    from colibri_py.memory.budget import size_text

    return size_text(size) if size else "nothing"
