"""Plan a model on this machine, measure the machine, and put the two together."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.shards import Checkpoint, shard_copies
from colibri_py.checkpoint.store import FileStore, WeightStore
from colibri_py.engine.budget import plannable_memory
from colibri_py.engine.needs import needed_weights
from colibri_py.engine.plan import Plan, make_plan
from colibri_py.engine.selection import refuse_small_card, start_on_best_backend
from colibri_py.errors import CheckpointError
from colibri_py.forecast.bandwidth import drive_speed, memory_bandwidth
from colibri_py.forecast.estimate import estimate, expected_hit_rate
from colibri_py.forecast.sizes import prepared_bytes, token_work
from colibri_py.models.families import family_of
from colibri_py.runtime.backend import Backend
from colibri_py.settings import Settings

_PLAN_FIELDS = (
    "bits",
    "context",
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
)


@dataclass
class _Choice:
    backend: Backend
    plan: Plan
    remark: str = ""


def forecast(folder: Path, settings: Settings) -> dict[str, Any]:
    """What `colibri plan --json` prints. `folder` needs to hold only config.json."""
    config = Config.read(folder)
    family_of(config)
    dirs = [Path(other).expanduser() for other in settings.dirs]
    shards, files = _open(folder, dirs)
    asked = needed_weights(config, files)
    store = files or asked

    def plan_on(backend: Backend) -> _Choice:
        plan = make_plan(config, store, settings, plannable_memory(backend, settings))
        refuse_small_card(plan, backend, settings)
        return _Choice(backend, plan)

    choice = start_on_best_backend(settings, plan_on)
    backend, plan = choice.backend, choice.plan
    work = token_work(config, asked, store, plan)
    memory_bytes_s = memory_bandwidth(backend, plan.bits)
    drive = None
    if plan.cache_slots is not None or plan.streamed_layers:
        drive = drive_speed(folder, shards, files.open_reader if files else None)
    hit_rate = expected_hit_rate(plan, work)
    speed = estimate(plan, work, hit_rate, memory_bytes_s, drive.bytes_s if drive else math.inf)

    present = sum(shard.stat().st_size for shard in shards)
    return {
        "backend": backend.name,
        "remark": choice.remark,
        "from_config_alone": files is None,
        "plan": {name: getattr(plan, name) for name in _PLAN_FIELDS},
        "disk": {
            "model_bytes": present if files else asked.stored_bytes(),
            "download_bytes": 0 if files else max(0, asked.stored_bytes() - present),
            "prepared_bytes": prepared_bytes(asked, store, plan.bits),
        },
        "measured": {"memory_bytes_s": memory_bytes_s, "drive": drive._asdict() if drive else None},
        "estimate": asdict(speed),
    }


def _open(folder: Path, dirs: list[Path]) -> tuple[list[Path], WeightStore | None]:
    """The shards that are there, and their store if they are all there and whole."""
    try:
        checkpoint = Checkpoint(folder, dirs)
    except CheckpointError:  # saying what is wrong with them is the job of `colibri check`
        return [path for path, *_ in shard_copies(folder, dirs) if path.is_file()], None
    return [path for path, *_ in checkpoint.copies], FileStore(checkpoint)
