"""From a model and settings to a running engine."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, Protocol

from colibri_py.engine.drafter_plan import Described, plan_with_drafters
from colibri_py.engine.engine import Engine
from colibri_py.engine.head import LoadedHead
from colibri_py.engine.loaded import Loaded
from colibri_py.engine.selection import Vet, refuse_small_card, start_on_best_backend, trust
from colibri_py.engine.tiles import choose_tile
from colibri_py.errors import CheckpointError, ComputeError, InputError, WatchdogError
from colibri_py.memory.budget import Budget, plannable_memory, within_free_memory
from colibri_py.memory.claims import Claim, planning_alone
from colibri_py.memory.plan import Plan
from colibri_py.memory.planner import make_plan
from colibri_py.models.families import Architecture, build, family_of, stored_head
from colibri_py.models.stop_ids import stop_ids
from colibri_py.options import Settings
from colibri_py.runtime.backend import Backend, cpu_backend
from colibri_py.runtime.machine import default_threads
from colibri_py.state.snapshots import Snapshots
from colibri_py.weights.compared import CopyComparison
from colibri_py.weights.config import Config
from colibri_py.weights.loading import Progress, split_progress
from colibri_py.weights.prepared import PreparedWeights
from colibri_py.weights.share import require_whole
from colibri_py.weights.source import FileSource, Source
from colibri_py.weights.sources.opening import open_source
from colibri_py.weights.sources.synthetic import Synthetic
from colibri_py.weights.sources.synthetic.source import RandomSource

_COMPARING_SHARE = 0.5  # of the progress of a start that has copies of shards to compare

_log = logging.getLogger(__name__)


class Cluster(Protocol):
    def take_experts(self, model: Architecture, source: FileSource) -> Architecture:
        """The same model, with its experts elsewhere."""

    def connect(self, plan: Plan, *, exact: bool) -> None:
        """Return once every expert has an owner that is ready."""

    def close(self) -> None:
        """End its thread and its connections."""


def load_engine(
    model: Path | Synthetic,
    settings: Settings,
    progress: Progress | None = None,
    *,
    backend: Backend | None = None,
    fall_back: bool = False,
    drafters: bool = False,
    advise: Callable[[Settings, Budget], str] | None = None,
    cluster: Cluster | None = None,
) -> Engine:
    """Load a folder or a GGUF file, or make up a synthetic model.

    Args:
        progress: Gets the fraction loaded.
        backend: Overrides the settings' backend.
        fall_back: If the GPU fails later, warn and move to the CPU instead of raising DeviceError.
        drafters: Load the head and the draft model too, as the settings say. `draft` is a path.
        advise: Gives a clause to end the error with, if the model does not fit the budget.
        cluster: Holds and computes the experts. It is closed with the engine, or on an error.
    """
    try:
        return _load(model, settings, progress, backend, fall_back, drafters, advise, cluster)
    except BaseException:  # The traceback may be kept, as a notebook does.
        if cluster:
            cluster.close()
        raise


def _load(
    model: Path | Synthetic,
    settings: Settings,
    progress: Progress | None,
    backend: Backend | None,
    fall_back: bool,
    drafters: bool,
    advise: Callable[[Settings, Budget], str] | None,
    cluster: Cluster | None,
) -> Engine:
    source, stops = _open(model, settings, may_be_share=cluster is not None)
    architecture = build(source)
    if cluster:
        assert isinstance(source, FileSource)
        architecture = cluster.take_experts(architecture, source)
        settings = replace(settings, mtp=False, expert_cache=None)  # A head has experts too.
    snapshots = Snapshots(room=0)
    files = None
    if isinstance(source, FileSource):
        files = _ModelFiles(architecture, source, settings, snapshots)
    threads = settings.threads or default_threads()
    draft = _DraftFiles(Path(settings.draft), settings) if drafters and settings.draft else None

    def plan_for(backend: Backend, settings: Settings) -> Plan:
        available = plannable_memory(backend, settings)
        if settings.ram is not None or settings.vram is not None:
            available = within_free_memory(available, backend)
        if backend.exact != settings.exact:  # A backend that the caller gave has the last word.
            settings = replace(settings, exact=backend.exact, cache_bits=None)
        plan_within = partial(make_plan, architecture, source, settings)
        try:
            if drafters:
                main = Described(architecture, source)
                second = draft.described if draft and settings.draft else None
                plan = plan_with_drafters(plan_within, available, settings, main, second)
            else:
                plan = plan_within(available)
        except ComputeError as error:
            if advise is None:
                raise
            raise ComputeError(f"{error}{advise(settings, available)}") from None
        refuse_small_card(plan, backend, settings)
        return plan

    def load(backend: Backend, plan: Plan, progress: Progress | None, vet: Vet) -> Loaded:
        vet(plan)
        choose_tile(backend, settings.cache_dir)
        if files is None:
            return Loaded(architecture, source, backend, plan, snapshots, threads, progress)
        second = None
        if draft and plan.draft:  # first, since its faults should not wait for the large model
            share = plan.draft.size / (plan.draft.size + plan.held_bytes)
            drafting, progress = split_progress(progress, share)
            second = draft.start(backend, plan.draft.own, threads, drafting)
        loaded = files.start(backend, plan, threads, progress)
        loaded.draft = second
        return loaded

    def start(
        backend: Backend, settings: Settings, progress: Progress | None, vet: Vet = trust
    ) -> Loaded:
        with planning_alone():
            plan = plan_for(backend, settings)
            claim = Claim(plan.host_bytes(on_card=not backend.uses_host_memory))
        while True:  # The backend bounds the tries: at last it raises a plain DeviceError.
            try:
                loaded = load(backend, plan, progress, vet)
                break
            except WatchdogError as error:
                _log.warning("%s; trying again in smaller portions", error)
        loaded.claim = claim
        return loaded

    if backend is None:
        loaded = start_on_best_backend(
            settings, lambda chosen, vet: start(chosen, settings, progress, vet)
        )
    else:
        loaded = start(backend, settings, progress)
    if cluster:
        try:
            cluster.connect(loaded.placement.plan, exact=loaded.backend.exact)
        except BaseException:
            loaded.close()
            raise
    same_model = replace(settings, bits=loaded.placement.plan.bits)

    def load_on_cpu() -> Loaded:
        cpu = cpu_backend(exact=settings.exact, threads=threads)
        # A cache, chunk or draft model that suited the GPU may not fit here.
        with suppress(ComputeError):
            return start(cpu, same_model, None)
        return start(cpu, replace(same_model, expert_cache=None, chunk=None, draft=None), None)

    return Engine(
        architecture,
        loaded,
        snapshots,
        name=source.name,
        model_type=architecture.model_type,
        stop_ids=stops,
        threads=threads,
        load_on_cpu=load_on_cpu if fall_back else None,
        on_close=cluster.close if cluster else None,
    )


class _ModelFiles:
    """A model's open files and its part of the cache, from which any backend can load."""

    def __init__(
        self, model: Architecture, source: FileSource, settings: Settings, snapshots: Snapshots
    ) -> None:
        self._model = model
        self._source = source
        self._cache_dir = settings.cache_dir
        self._snapshots = snapshots
        folders = [source.path, *settings.shard_folders]
        self._copies = CopyComparison(source.files, folders, settings.cache_dir)
        part: Literal["", "trunk"] = "trunk" if model.manifest.elsewhere else ""
        self._prepared = PreparedWeights(model.manifest, source, settings.cache_dir, part=part)

    def start(
        self, backend: Backend, plan: Plan, threads: int, progress: Progress | None
    ) -> Loaded:
        if self._copies.is_pending:
            comparing, progress = split_progress(progress, _COMPARING_SHARE)
            self._copies.run(comparing)
        try:
            return self._load(backend, plan, threads, progress)
        except CheckpointError:
            if not self._prepared.discard_damaged():
                raise
        # Outside the handler, whose traceback holds on to the first try's memory.
        return self._load(backend, plan, threads, progress)

    def _load(
        self, backend: Backend, plan: Plan, threads: int, progress: Progress | None
    ) -> Loaded:
        source, progress = self._prepared.open(plan.bits, threads, progress)
        loaded = Loaded(self._model, source, backend, plan, self._snapshots, threads, progress)
        loaded.after_failed_read = self._prepared.discard_damaged
        if plan.head:
            try:
                loaded.head = self._load_head(loaded, threads)
            except (CheckpointError, InputError) as error:
                _log.warning("the prediction head cannot be used: %s", error)
                loaded.placement.plan = replace(plan, head=None)
        return loaded

    def _load_head(self, loaded: Loaded, threads: int) -> LoadedHead:
        head = stored_head(self._model, self._source)
        assert head
        prepared = PreparedWeights(head.manifest, self._source, self._cache_dir, part="head")
        try:
            source, _ = prepared.open(loaded.placement.plan.bits, threads, None)
            return LoadedHead(head, source, loaded.backend, loaded.placement, threads)
        finally:
            prepared.discard_damaged()


class _DraftFiles:
    def __init__(self, path: Path, settings: Settings) -> None:
        settings = replace(settings, dirs=())
        source, _ = _open(path, settings)
        assert isinstance(source, FileSource)
        self.described = Described(build(source), source)
        self._snapshots = Snapshots(room=0)
        self._files = _ModelFiles(self.described.model, source, settings, self._snapshots)

    def start(self, backend: Backend, plan: Plan, threads: int, progress: Progress) -> Engine:
        model, source = self.described
        return Engine(
            model,
            self._files.start(backend, plan, threads, progress),
            self._snapshots,
            name=source.name,
            model_type=model.model_type,
            stop_ids=frozenset(),
            threads=threads,
        )


def _open(
    model: Path | Synthetic, settings: Settings, *, may_be_share: bool = False
) -> tuple[Source, frozenset[int]]:
    """The model's weights and stop ids."""
    if isinstance(model, Synthetic):
        return RandomSource(model), frozenset()
    if not may_be_share:
        require_whole(model)
    family_of(Config.read(model))  # an unknown family is a better message than any about its files
    return open_source(model, settings.shard_folders), stop_ids(model)
