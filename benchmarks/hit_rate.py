"""The expert cache against a per-layer LRU, on the synthetic trace: python -m benchmarks.hit_rate

It counts and times nothing else, so every machine prints the same table.
"""

import sys
from collections import deque
from functools import lru_cache

import numpy as np

from colibri_py.streaming.cache import ExpertCache, Use
from colibri_py.streaming.lots import Routed
from colibri_py.tools.routing_trace import RoutingTrace

LAYERS = 92
EXPERT_BYTES = 17_547_264
SIZES_GB = (2, 4, 8, 16, 26, 52, 78, 157, 323)
LEAST_AT_8_GB = 0.08
WARM_UP_TOKENS = 200  # the largest cache is full by then
COUNTED_TOKENS = 100

Token = list[list[int]]  # each layer's experts


def draw_tokens(count: int, layers: int) -> list[Token]:
    trace = RoutingTrace()
    return [[trace.route(layer) for layer in range(layers)] for _ in range(count)]


def visit(cache: ExpertCache, layer: int, experts: list[int], use: Use = Use.DECODE) -> list[int]:
    """`visit_rows` for one row, whose best expert is the last."""
    return visit_rows(cache, layer, [experts[::-1]], use)


def visit_rows(cache: ExpertCache, layer: int, rows: list[list[int]], use: Use) -> list[int]:
    """A layer's turn as the streamer takes it on a CPU, if reads land in order. Gives the hits."""
    routed = Routed(np.array(rows, np.int32))
    experts = routed.experts
    cache.begin(layer, use, routed)
    hits = list(cache.claim(layer, experts, use))
    waiting = deque(expert for expert in experts if expert not in hits)
    reading: deque[int] = deque()
    computed = hits
    while True:
        while waiting and cache.reserve(layer, waiting[0], use) is not None:
            reading.append(waiting.popleft())
        if computed:
            cache.release(layer, computed)
            computed = []
        elif reading:
            computed = [reading.popleft()]
        else:
            return hits


def our_hit_rate(tokens: list[Token], slots: int, warm_up: int) -> float:
    cache = ExpertCache(slots)
    hits = [sum(len(visit(cache, *turn)) for turn in enumerate(token)) for token in tokens]
    return sum(hits[warm_up:]) / _requests(tokens[warm_up:])


def lru_hit_rate(tokens: list[Token], slots: int, warm_up: int) -> float:
    """Each layer has an equal share of the slots, and looks its experts up one by one."""
    layers = len(tokens[0])
    hits = 0
    for layer in range(layers):
        fetch = lru_cache(slots // layers + (layer < slots % layers))(lambda expert: expert)
        for index, token in enumerate(tokens):
            if index == warm_up:
                hits -= fetch.cache_info().hits
            for expert in token[layer]:
                fetch(expert)
        hits += fetch.cache_info().hits
    return hits / _requests(tokens[warm_up:])


def _requests(tokens: list[Token]) -> int:
    return sum(len(experts) for token in tokens for experts in token)


def main() -> int:
    tokens = draw_tokens(WARM_UP_TOKENS + COUNTED_TOKENS, LAYERS)
    print("| Cache, GB | Slots | Hits, % | Per-layer LRU, % |\n|---:|---:|---:|---:|")
    missed = []
    for size in SIZES_GB:
        slots = size * 10**9 // EXPERT_BYTES
        ours = our_hit_rate(tokens, slots, WARM_UP_TOKENS)
        lru = lru_hit_rate(tokens, slots, WARM_UP_TOKENS)
        print(f"| {size} | {slots:,} | {100 * ours:.1f} | {100 * lru:.1f} |")
        if ours < max(lru, LEAST_AT_8_GB if size == 8 else 0):
            missed.append(size)
    if missed:
        print(f"\nThe target is missed at {missed} GB.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
