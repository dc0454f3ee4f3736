"""Plan a model on this machine, measure the machine, and put the two together."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from colibri_py.engine.selection import Vet, refuse_small_card, start_on_best_backend
from colibri_py.errors import CheckpointError
from colibri_py.memory.budget import GB, card_budget, plannable_memory, wired_limit_advice
from colibri_py.memory.plan import Plan
from colibri_py.memory.planner import make_plan
from colibri_py.models.families import build, family_of
from colibri_py.options import Settings
from colibri_py.runtime.backend import Backend, cpu_backend
from colibri_py.tools.forecast.bandwidth import bus_bandwidth, drive_speed, memory_bandwidth
from colibri_py.tools.forecast.estimate import Bandwidths, estimate
from colibri_py.tools.forecast.sizes import prepared_bytes, token_work
from colibri_py.weights.config import Config
from colibri_py.weights.sources.config_only import ConfigSource
from colibri_py.weights.sources.folder import FolderSource
from colibri_py.weights.sources.safetensors import read_header
from colibri_py.weights.sources.shards import Checkpoint, shard_copies

_PLAN_FIELDS = (
    "bits",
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

# For `vram` on a machine without a GPU: a common card, on 16 lanes of PCIe 4.
_ASSUMED_CARD = Bandwidths(memory=800 * GB, bus=25 * GB)


@dataclass
class _Choice:
    backend: Backend
    plan: Plan
    remark: str = ""


def forecast(folder: Path, settings: Settings) -> dict[str, Any]:
    """What `colibri plan --json` prints. `folder` needs to hold only config.json."""
    config = Config.read(folder)
    family_of(config)
    dirs = settings.shard_folders
    shards, files = _open(config, folder, dirs)
    source = files or ConfigSource(config)
    model = build(source)

    def plan_on(backend: Backend, vet: Vet) -> _Choice:
        budget = plannable_memory(backend, settings)
        if _assumes_card(backend, settings):
            budget = card_budget(settings, free_on_card=0)
        plan = make_plan(model, source, settings, budget)
        refuse_small_card(plan, backend, settings)
        vet(plan)
        return _Choice(backend, plan)

    choice = start_on_best_backend(settings, plan_on)
    backend, plan = choice.backend, choice.plan
    is_short = plan.cache_slots is not None or plan.streamed_layers
    wired = wired_limit_advice(backend, settings) if is_short else None
    work = token_work(model, source, plan)
    speeds = _memory_speeds(backend, plan, settings)
    drive = None
    if plan.disk_trunk_bytes or None not in (plan.cache_slots, plan.host.cache_slots):
        drive = drive_speed(folder, shards, files.open_reader if files else None)
        speeds = replace(speeds, drive=drive.bytes_s)

    present = sum(shard.stat().st_size for shard in shards)
    whole = source.release_bytes(model.manifest) if isinstance(source, ConfigSource) else present
    return {
        "backend": backend.name,
        "remark": choice.remark,
        "assumed_card": _assumes_card(backend, settings),
        "from_config_alone": files is None,
        "plan": {name: getattr(plan, name) for name in _PLAN_FIELDS},
        "host": {
            "layers": len(plan.host.layers),
            "trunk_bytes": plan.host.trunk_bytes,
            "held_expert_bytes": plan.host.expert_bytes,
            "cache_slots": plan.host.cache_slots,
        },
        "disk": {
            "model_bytes": whole,
            "download_bytes": max(0, whole - present),
            "prepared_bytes": prepared_bytes(model.manifest, source, plan.bits),
        },
        "measured": {
            "memory_bytes_s": speeds.memory,
            "bus_bytes_s": speeds.bus if plan.host.held_bytes else None,
            "host_memory_bytes_s": speeds.host_memory if plan.host.held_bytes else None,
            "drive": drive._asdict() if drive else None,
        },
        "wired_limit": wired and {"mb": wired[0], "gain_bytes": wired[1]},
        "estimate": asdict(estimate(plan, work, speeds)),
    }


def _assumes_card(backend: Backend, settings: Settings) -> bool:
    return settings.vram is not None and not backend.is_gpu


def _memory_speeds(backend: Backend, plan: Plan, settings: Settings) -> Bandwidths:
    measured = memory_bandwidth(backend, plan.bits)
    if _assumes_card(backend, settings):
        return replace(_ASSUMED_CARD, host_memory=measured)
    if not plan.host.held_bytes:
        return Bandwidths(measured)
    host = memory_bandwidth(cpu_backend(exact=settings.exact, threads=settings.threads), plan.bits)
    return Bandwidths(measured, bus=bus_bandwidth(backend), host_memory=host)


def _open(config: Config, folder: Path, dirs: list[Path]) -> tuple[list[Path], FolderSource | None]:
    """The shards that are there and whole, and their source if they all are."""
    try:
        checkpoint = Checkpoint(folder, dirs)
    except CheckpointError:  # saying what is wrong with them is the job of `colibri check`
        return [path for path, *_ in shard_copies(folder, dirs) if _is_whole(path)], None
    return [path for path, *_ in checkpoint.copies], FolderSource(config, checkpoint)


def _is_whole(shard: Path) -> bool:
    try:
        read_header(shard)
    except CheckpointError:
        return False
    return True
