"""`colibri bench`'s timed runs, and their profile."""

from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from colibri_py.cluster.notice import running_cluster
from colibri_py.engine import Engine, load_engine
from colibri_py.memory.planner import ASSURED_CONTEXT
from colibri_py.options import Settings
from colibri_py.tools.advice import what_would_fit
from colibri_py.tools.benchmark import Lengths, measurements, peak_rss_bytes
from colibri_py.tools.display import Display
from colibri_py.tools.profiling.limits import measure_limits
from colibri_py.tools.profiling.profile import Timings, time_operations, totals
from colibri_py.tools.routing_trace import RouteByTrace, RoutingTrace
from colibri_py.weights.sources.synthetic import Synthetic


def speed_report(
    model: Path | Synthetic,
    settings: Settings,
    lengths: Lengths,
    repeats: int,
    display: Display,
    *,
    trace: bool,
    profile: bool,
) -> dict[str, Any]:
    if settings.ctx is None and lengths.total > ASSURED_CONTEXT:
        settings = replace(settings, ctx=lengths.total)
    advise = partial(what_would_fit, model) if isinstance(model, Synthetic) else None
    cluster = None if isinstance(model, Synthetic) else running_cluster(model, settings.cache_dir)
    with display.stage("Loading") as progress:
        started = perf_counter()
        engine = load_engine(model, settings, progress, advise=advise, cluster=cluster)
        load_s = perf_counter() - started
    with closing(engine):
        display.note(engine.summary)
        if trace:
            _route_by_trace(engine, model)
        report = {
            "backend": engine.backend_name,
            "bits": engine.bits,
            "quantized_types": engine.plan.quantized_types,
            "cache_bits": engine.plan.cache_bits,
            "exact": settings.exact,
            "threads": engine.threads,
            "depth": lengths.depth,
            "prompt_tokens": lengths.prompt,
            "tokens": lengths.decode,
            "draft_length": lengths.draft,
            "repeats": repeats,
            "load_s": load_s,
            **_timed_runs(engine, lengths, repeats, display),
            "held_bytes": engine.held_bytes,
            "peak_rss_bytes": peak_rss_bytes(),
            "peak_vram_bytes": engine.backend.peak_vram_bytes(),
        }
        timings = time_operations(engine, lengths) if profile else None
    # Measuring the limits takes memory, so it waits until the model has given up its own.
    return report | {"profile": timings and _profile(timings, lengths.decode)}


def _route_by_trace(engine: Engine, model: Path | Synthetic) -> None:
    assert isinstance(model, Synthetic)
    trace = RoutingTrace(model.experts, model.top_k)
    engine.record_with(RouteByTrace(trace))


def _timed_runs(engine: Engine, lengths: Lengths, repeats: int, display: Display) -> dict[str, Any]:
    source_of_runs = measurements(engine, lengths)
    runs = []
    with display.stage("Measuring") as progress:
        for index in range(1 + repeats):
            progress(index / (1 + repeats))
            runs.append(asdict(next(source_of_runs)))
    warm_up, *timed = runs
    measured = [name for name, value in warm_up.items() if value is not None]
    samples = {name: [run[name] for run in timed] for name in measured}
    return {
        **{name: median(samples[name]) if name in samples else None for name in warm_up},
        "spread": {
            name: {"min": min(values), "max": max(values)} for name, values in samples.items()
        },
    }


def _profile(timings: Timings, decode_steps: int) -> dict[str, Any]:
    limits = measure_limits(timings.backend)
    return {
        "memory_bytes_s": limits.bytes_s,
        "multiply_adds_s": limits.multiply_adds_s,
        "prefill": [asdict(total) for total in totals(timings.prefill, limits)],
        "decode": [asdict(total) for total in totals(timings.decode, limits, decode_steps)],
    }
