"""What `/metrics` shows."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from colibri_py.generate.result import Stats
from colibri_py.runtime.machine import resident_memory
from colibri_py.server.guards import owner_of

# The fields of `Stats` that add up, each with its metric's name and help.
_TOTALS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached or not"),
    "cached_tokens": ("cached_tokens", "Prompt tokens resumed from a snapshot"),
    "generated_tokens": ("generated_tokens", "Tokens generated"),
    "drafted_tokens": ("drafted_tokens", "Guesses at next tokens that a pass checked"),
    "accepted_tokens": ("accepted_tokens", "Drafted tokens that were right"),
    "decode_s": ("decode_seconds", "Time spent on tokens after the first"),
}
# All owners share the cache of experts, so these depend on what the others have sent.
_SHARED_TOTALS = {
    "expert_hits": ("expert_hits", "Experts that were in memory when needed"),
    "expert_misses": ("expert_misses", "Experts that had to be read"),
    "disk_bytes": ("disk_bytes", "Bytes of weights read from disk"),
}
_WAIT_BUCKETS_S = (0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


class Metrics:
    """The figures of one owner. Those of the whole process are shown only if there is no other."""

    def __init__(self, *, is_only_owner: bool) -> None:
        self.registry = registry = CollectorRegistry()
        if is_only_owner:
            ProcessCollector(registry=registry)  # which gives nothing but on Linux
            memory = Gauge("colibri_memory_bytes", "RAM that the server holds", registry=registry)
            memory.set_function(resident_memory)
        self.responses = Counter(
            "colibri_responses", "HTTP responses", ["status"], registry=registry
        )
        self.generations = Counter(
            "colibri_generations", "Admitted requests that ended", ["outcome"], registry=registry
        )
        self.running = Gauge("colibri_running", "Requests being computed", registry=registry)
        self.waiting = Gauge("colibri_waiting", "Requests in the queue", registry=registry)
        self._first_token = Histogram(
            "colibri_first_token_seconds",
            "Time from leaving the queue to the first token",
            buckets=_WAIT_BUCKETS_S,
            registry=registry,
        )
        totals = _TOTALS | _SHARED_TOTALS if is_only_owner else _TOTALS
        self._totals = {
            field: Counter(f"colibri_{name}", description, registry=registry)
            for field, (name, description) in totals.items()
        }

    def add_progress(self, before: Stats | None, after: Stats) -> None:
        """Count what one reply has cost since `before`, which is None at its start."""
        if after.generated_tokens and not (before and before.generated_tokens):
            self._first_token.observe(after.ttft_s)
        for field, counter in self._totals.items():
            if (growth := getattr(after, field) - getattr(before, field, 0)) > 0:
                counter.inc(growth)


class CountResponses:
    """ASGI middleware. Among several owners, a request without a key counts for none."""

    def __init__(self, app: ASGIApp, metrics: Mapping[str, Metrics]) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            is_start = message["type"] == "http.response.start"
            if is_start and (metrics := self._metrics.get(owner_of(scope))):
                metrics.responses.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, count_and_send)
