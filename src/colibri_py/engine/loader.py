"""From a folder and settings to a running engine."""

from pathlib import Path

from colibri_py.checkpoint.config import Config, stop_ids
from colibri_py.checkpoint.loading import Loading, Progress
from colibri_py.checkpoint.shards import Checkpoint
from colibri_py.engine.engine import Engine
from colibri_py.engine.plan import make_plan
from colibri_py.experts.resident import hold_experts
from colibri_py.experts.source import ExpertSource
from colibri_py.experts.streaming import ExpertStreamer
from colibri_py.models.families import family_of
from colibri_py.models.weights import Weights
from colibri_py.runtime.backend import Backend, cpu_backend
from colibri_py.runtime.graph import Experts
from colibri_py.runtime.machine import available_memory, default_threads
from colibri_py.settings import Settings


def load_engine(
    folder: Path,
    settings: Settings,
    progress: Progress | None = None,
    *,
    backend: Backend | None = None,
) -> Engine:
    """`progress` gets the fraction loaded. A `backend` that is given overrides the settings'."""
    config = Config.read(folder)
    family = family_of(config)
    checkpoint = Checkpoint(folder)
    threads = settings.threads or default_threads()
    backend = backend or cpu_backend(exact=settings.exact, threads=threads)
    plan = make_plan(config, checkpoint, settings, available_memory())

    loading = Loading()
    streamer = None
    if plan.cache_slots is not None:
        streamer = ExpertStreamer(backend, plan.cache_slots, plan.slot_bytes)

    def place_experts(source: ExpertSource) -> Experts:
        source.check()
        return streamer.add_layer(source) if streamer else hold_experts(source, backend, loading)

    network = family(config, Weights(checkpoint, plan.bits, backend, loading, place_experts))
    engine = Engine(
        network,
        backend,
        streamer,
        plan,
        folder=folder,
        model_type=config.model_type,
        stop_ids=stop_ids(folder),
        threads=threads,
        exact=settings.exact,
    )
    loading.run(backend, threads, progress)
    return engine
