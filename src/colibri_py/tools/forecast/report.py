"""Plan a model on a machine, find the speeds of that machine, and put the two together."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from colibri_py.engine.drafter_plan import Described, plan_with_drafters
from colibri_py.engine.selection import Vet, refuse_small_card, start_on_best_backend
from colibri_py.errors import CheckpointError, ComputeError, InputError
from colibri_py.memory.budget import (
    GB,
    Budget,
    card_budget,
    plannable_memory,
    size_text,
    wired_limit_advice,
)
from colibri_py.memory.plan import Plan
from colibri_py.memory.planner import make_plan
from colibri_py.models.families import build, family_of
from colibri_py.options import Settings
from colibri_py.runtime.backend import Backend, cpu_backend
from colibri_py.tools.forecast.bandwidth import bus_bandwidth, drive_speed, memory_bandwidth
from colibri_py.tools.forecast.cluster import Cluster, estimate_cluster, owners_of
from colibri_py.tools.forecast.estimate import Bandwidths, estimate
from colibri_py.tools.forecast.machine import (
    ASSUMED_MAC_SPEED,
    ASSUMED_SPEEDS,
    Given,
    Kind,
    Machine,
    kind_of,
    other_machine,
)
from colibri_py.tools.forecast.sizes import disk_of_shares, prepared_bytes, routing_of, token_work
from colibri_py.tools.forecast.upgrades import bottleneck, speed_fields, upgrades
from colibri_py.weights.config import Config, names_gguf
from colibri_py.weights.share import Marker, Share
from colibri_py.weights.source import FileSource
from colibri_py.weights.sources.config_only import ConfigSource
from colibri_py.weights.sources.opening import open_source, weight_files
from colibri_py.weights.sources.safetensors import read_header

_PLAN_FIELDS = (
    "bits",
    "quantized_types",
    "cache_bits",
    "context",
    "context_bound",
    "chunk",
    "trunk_bytes",
    "resident_trunk_bytes",
    "streamed_trunk_bytes",
    "streamed_layers",
    "trunk_buffer_bytes",
    "expert_bytes",
    "held_expert_bytes",
    "cache_slots",
    "state_bytes",
    "scratch_bytes",
    "first_state_bytes",
    "first_scratch_bytes",
)

_PROCESS_BYTES = 450_000_000  # what a process with 16 threads takes beside the model

_Planner = Callable[[Settings, Budget], Plan]


@dataclass
class _Choice:
    kind: Kind
    budget: Budget
    plan: Plan
    backend: Backend | None  # None on a machine that is not here
    remark: str = ""


def forecast(
    folder: Path, settings: Settings, given: Given | None = None, cluster: Cluster | None = None
) -> dict[str, Any]:
    """What `colibri plan --json` prints. `folder` needs only config.json, or is a GGUF file."""
    given = given or Given()
    machine = other_machine(given, settings)
    config = Config.read(folder)
    family_of(config)
    shards, files = _open(folder, settings.shard_folders)
    source = files or ConfigSource(config)
    model = build(source)
    if cluster and not model.manifest.experts:
        raise InputError("this model has no experts to share out, so leave out --machines")
    draft = _described(Path(settings.draft)) if settings.draft else None
    planner = partial(_make_plan, Described(model, source), draft)

    if machine:
        settings = machine.settings
        choice = _plan_elsewhere(planner, machine)
    else:
        choice = start_on_best_backend(settings, partial(_plan_here, planner, settings))
    backend, plan = choice.backend, choice.plan
    is_short = plan.cache_slots is not None or plan.streamed_layers
    wired = wired_limit_advice(backend, settings) if backend and is_short else None
    work = token_work(model, source, plan)

    drive: dict[str, Any] = {"unbuffered": None, "measured_on": None}

    def measure_drive() -> float:
        measured = drive_speed(folder, shards, files.open_reader if files else None)
        drive.update(measured._asdict())
        return measured.bytes_s

    speeds, origins = _speeds(choice, settings, given, measure_drive)
    if "drive" in origins:
        drive["bytes_s"] = speeds.drive
    plan_within = partial(planner, replace(settings, bits=plan.bits))

    present = sum(shard.stat().st_size for shard in shards)
    whole = source.release_bytes(model.manifest) if isinstance(source, ConfigSource) else present
    if Marker.read(folder):  # the whole model is a download of its own
        present = 0
    report: dict[str, Any] = {
        "backend": machine.backend if machine else backend and backend.name,
        "remark": choice.remark,
        "machine": machine and {"kind": machine.kind, "ram": settings.ram, "vram": settings.vram},
        "assumed_card": choice.kind == "card" and not (backend and backend.is_gpu),
        "from_config_alone": files is None,
        "plan": {name: getattr(plan, name) for name in _PLAN_FIELDS},
        "drafters": {
            "head": plan.head and {"bytes": plan.head.size, "cache_slots": plan.head.cache_slots},
            "draft": plan.draft and {"bytes": plan.draft.size, "context": plan.draft.own.context},
        },
        "host": {
            "layers": len(plan.host.layers),
            "trunk_bytes": plan.host.trunk_bytes,
            "held_expert_bytes": plan.host.expert_bytes,
            "cache_slots": plan.host.cache_slots,
        },
        "disk": {
            "model_bytes": whole,
            "download_bytes": whole if machine else max(0, whole - present),
            "prepared_bytes": prepared_bytes(model.manifest, source, plan.bits),
        },
        "measured": {
            "memory_bytes_s": speeds.memory,
            "bus_bytes_s": speeds.bus if plan.host.held_bytes else None,
            "host_memory_bytes_s": speeds.host_memory if plan.host.held_bytes else None,
            "drive": drive if "drive" in origins else None,
        },
        "origins": origins,
        "wired_limit": wired and {"mb": wired[0], "gain_bytes": wired[1]},
        "estimate": asdict(estimate(plan, work, speeds)),
        "bottleneck": bottleneck(choice.kind, plan, work, speeds),
        "upgrades": upgrades(choice.kind, plan, work, speeds, choice.budget, plan_within),
        "cluster": None,
    }
    if cluster:
        is_asked = settings.expert_cache is not None
        owners = owners_of(plan, work, choice.budget, cluster.machines, is_cache_asked=is_asked)
        speed = estimate_cluster(plan, work, routing_of(model.manifest), speeds, cluster, owners)
        count = cluster.machines
        # Each machine has all of a GGUF model, and prepares all its experts.
        shares = [Share(1, 1) if names_gguf(folder) else Share(n + 1, count) for n in range(count)]
        disks = disk_of_shares(model.manifest, source, plan.bits, whole, shares)
        report["cluster"] = {
            "link_bytes_s": cluster.link_bytes_s,
            "delay_s": cluster.delay_s,
            "machines": [
                {
                    "held_expert_bytes": owner.slots * plan.slot_bytes,
                    "download_bytes": share,
                    "prepared_bytes": prepared,
                }
                for owner, (share, prepared) in zip(owners, disks, strict=True)
            ],
            "estimate": asdict(speed),
        }
    return report


def _described(folder: Path) -> Described:
    config = Config.read(folder)
    family_of(config)
    source = _open(folder, [])[1] or ConfigSource(config)
    return Described(build(source), source)


def _make_plan(
    main: Described, draft: Described | None, settings: Settings, budget: Budget
) -> Plan:
    return plan_with_drafters(partial(make_plan, *main, settings), budget, settings, main, draft)


def _plan_here(planner: _Planner, settings: Settings, backend: Backend, vet: Vet) -> _Choice:
    kind = kind_of(backend)
    budget = plannable_memory(backend, settings)
    if settings.vram is not None and not backend.is_gpu:
        kind, budget = "card", card_budget(settings, free_on_card=0)
    plan = planner(settings, budget)
    refuse_small_card(plan, backend, settings)
    vet(plan)
    return _Choice(kind, budget, plan, backend)


def _plan_elsewhere(planner: _Planner, machine: Machine) -> _Choice:
    settings = machine.settings
    room = max(0, int((settings.ram or 0) * GB) - _PROCESS_BYTES)
    budget = Budget(room)
    if machine.kind != "cpu":
        on_gpu = math.inf if settings.vram is None else settings.vram
        if machine.kind != "card":
            on_gpu = min(on_gpu, room / GB)
        own = card_budget(replace(settings, vram=on_gpu), free_on_card=0).own
        budget = Budget(own, room if machine.kind == "card" else 0, on_gpu=True)
    try:
        return _Choice(machine.kind, budget, planner(settings, budget), None)
    except ComputeError as error:
        need = str(error).partition(", but only")[0]  # the rest is advice for this machine
        where = "card" if machine.kind == "card" else "machine"
        raise ComputeError(f"{need}, but that {where} leaves it {size_text(budget.own)}") from None


def _speeds(
    choice: _Choice, settings: Settings, given: Given, measure_drive: Callable[[], float]
) -> tuple[Bandwidths, dict[str, str]]:
    """Of the parts that the plan uses, and whether each was given, measured or assumed."""
    plan, backend, fields = choice.plan, choice.backend, speed_fields(choice.kind)
    is_used = {
        "memory": True,
        "host_memory": plan.host.held_bytes,
        "bus": plan.host.held_bytes,
        "drive": plan.disk_trunk_bytes or None not in (plan.cache_slots, plan.host.cache_slots),
    }
    meters = _meters(backend, plan, settings) | {"drive": measure_drive} if backend else {}
    assumed = ASSUMED_SPEEDS | ({"ram": ASSUMED_MAC_SPEED} if choice.kind == "mac" else {})
    speeds, origins = {}, {}
    for part, field in fields.items():
        if not is_used[field]:
            continue
        if part in given.speeds:
            speeds[field], origins[part] = given.speeds[part] * GB, "given"
        elif part in meters:
            speeds[field], origins[part] = meters[part](), "measured"
        else:
            speeds[field], origins[part] = assumed[part] * GB, "assumed"
    return Bandwidths(**speeds), origins


def _meters(backend: Backend, plan: Plan, settings: Settings) -> dict[str, Callable[[], float]]:
    """For each part that this machine has, what measures it."""
    own = partial(memory_bandwidth, backend, plan.bits)
    if backend.uses_host_memory:
        return {"ram": own}

    def host() -> float:
        cpu = cpu_backend(exact=settings.exact, threads=settings.threads)
        return memory_bandwidth(cpu, plan.bits)

    return {"vram": own, "ram": host, "bus": partial(bus_bandwidth, backend)}


def _open(folder: Path, dirs: list[Path]) -> tuple[list[Path], FileSource | None]:
    """The shards that are there and whole, and their source if they all are."""
    try:
        source = open_source(folder, dirs)
    except CheckpointError:  # saying what is wrong with them is the job of `colibri check`
        if names_gguf(folder):  # whose sizes only its headers know
            raise
        return [path for path, *_ in weight_files(folder, dirs) if _is_whole(path)], None
    return [file.path for file, *_ in source.files], source


def _is_whole(shard: Path) -> bool:
    try:
        read_header(shard)
    except CheckpointError:
        return False
    return True
