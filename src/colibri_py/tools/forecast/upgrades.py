"""Which part of a machine holds decoding back, and what more of each part would bring."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from colibri_py.errors import ComputeError
from colibri_py.memory.budget import Budget
from colibri_py.memory.plan import Plan
from colibri_py.tools.forecast.estimate import Bandwidths, TokenWork, estimate
from colibri_py.tools.forecast.machine import Kind

_LEAST_GAIN = 1.05  # anything less is within the estimate's error


def speed_fields(kind: Kind) -> dict[str, str]:
    """The field of `Bandwidths` for each part that such a machine has."""
    if kind == "card":
        return {"vram": "memory", "ram": "host_memory", "bus": "bus", "drive": "drive"}
    return {"ram": "memory", "drive": "drive"}


def bottleneck(kind: Kind, plan: Plan, work: TokenWork, speeds: Bandwidths) -> str:
    """The part that takes the most of a token's time."""
    speed = estimate(plan, work, speeds)
    if speed.bound == "disk":
        return "drive"
    if speed.bound == "memory":
        return "vram" if kind == "card" else "ram"
    # Experts that the CPU computes where they lie do not cross the bus.
    experts_s = (speed.host_bytes_per_token - plan.host.trunk_bytes) / speeds.host_memory
    on_cpu = speeds.host_memory > speeds.bus and experts_s > plan.host.trunk_bytes / speeds.bus
    return "ram" if on_cpu else "bus"


def upgrades(
    kind: Kind,
    plan: Plan,
    work: TokenWork,
    speeds: Bandwidths,
    budget: Budget,
    plan_within: Callable[[Budget], Plan],
) -> list[dict[str, Any]]:
    """The speed with twice one size or one speed, for those that would help. The best is first."""
    tok_s = {}
    for part, field in speed_fields(kind).items():
        faster = replace(speeds, **{field: 2 * getattr(speeds, field)})
        tok_s[f"{part}_speed"] = estimate(plan, work, faster).tok_s
    larger = {"vram" if kind == "card" else "ram": budget._replace(own=2 * budget.own)}
    if kind == "card":
        larger["ram"] = budget._replace(host=2 * budget.host)
    if plan.cache_slots is not None or plan.streamed_layers:
        for part, more in larger.items():
            with suppress(ComputeError):
                tok_s[part] = estimate(plan_within(more), work, speeds).tok_s
    least = estimate(plan, work, speeds).tok_s * _LEAST_GAIN
    best_first = sorted(tok_s, key=tok_s.__getitem__, reverse=True)
    return [{"twice": name, "tok_s": tok_s[name]} for name in best_first if tok_s[name] >= least]
