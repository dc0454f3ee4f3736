"""A layer's choices go to their owners, and to other holders if an owner is lost."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_py.cluster.members import LostError, Member, Members
from colibri_py.cluster.messages import MOST_CHOICES, Call
from colibri_py.errors import ComputeError
from colibri_py.runtime.tensor import Floats

_CALLS_UNDER_WAY = 2  # to one owner: it works on one while the other crosses the link
_SPARE_ROUNDS = 2  # beyond one for each worker
_LEAST_DEADLINE_S = 60
_DEADLINE_FACTOR = 20  # times what a call's work took when the owner measured itself

Choices = NDArray[np.intp]  # each is row * top_k + rank


class Job(NamedTuple):
    """One layer's work. The first four are as in `Call`."""

    layer: int
    prefill: bool
    steady: bool
    activation: tuple[int, float, float]
    x: Floats
    ids: NDArray[np.int32]  # [rows, top_k]
    biases: Floats | None
    guesses: list[int]
    outputs: Floats  # to fill, with a row for each choice


class Dispatcher:
    """`counts` has the experts of each layer, and `shards_of` names the files that hold some."""

    def __init__(
        self, members: Members, counts: Sequence[int], shards_of: Callable[[list[int]], list[str]]
    ) -> None:
        self.counters: Counter[str] = Counter()
        self.members = members
        self._counts = counts
        self._shards_of = shards_of

    async def require_all(self) -> None:
        await self.members.admit_all()
        for count, owners in self.members.owners.items():
            if missing := [expert for expert in range(count) if expert not in owners]:
                raise self._nobody_has(missing)

    async def compute(self, job: Job) -> None:
        count, ids = self._counts[job.layer], job.ids.ravel()
        waiting = np.argsort(ids, kind="stable")  # so that each expert is read once
        for _ in range(len(self.members.present) + _SPARE_ROUNDS):
            if len(self.members.owners[count]) < count:
                await self.require_all()
            owners = self.members.owners[count]
            _, starts = np.unique(ids[waiting], return_index=True)
            shares = defaultdict(list)
            for first, end in pairwise([*starts.tolist(), len(waiting)]):
                shares[owners[int(ids[waiting[first]])]].append(waiting[first:end])
            lanes = []
            for member, runs in shares.items():
                pieces = _pieces(np.concatenate(runs))
                under_way = min(_CALLS_UNDER_WAY, len(pieces))
                lanes += [self._serve(member, job, pieces) for _ in range(under_way)]
            left = await asyncio.gather(*lanes)
            if not any(left):
                return
            waiting = np.concatenate([piece for pieces in left for piece in pieces])
            waiting = waiting[np.argsort(ids[waiting], kind="stable")]
        raise ComputeError(f"the cluster keeps losing its workers{self._losses()}")

    async def _serve(self, member: Member, job: Job, pieces: deque[Choices]) -> list[Choices]:
        """Returns the pieces that it could not get done."""
        while pieces:
            choices = pieces.popleft()
            work_s = len(choices) * member.pace.compute_s
            work_s += min(len(choices), self._counts[job.layer]) * member.pace.read_s
            within_s = _LEAST_DEADLINE_S + _DEADLINE_FACTOR * work_s
            call = self._call(member, job, choices)[:]
            try:
                reply = await self.members.ask(
                    member.address, "colibri_compute", within_s, name=member.name, call=call
                )
                self.members.check(member.name, reply)
            except LostError as reason:
                self.members.lose(member, reason)
                left = [choices, *pieces]
                pieces.clear()
                return left
            job.outputs[choices] = reply["outputs"]
            self.counters.update(reply["counts"])
            self.counters[f"calls to {member.address}"] += 1
        return []

    def _call(self, member: Member, job: Job, choices: Choices) -> Call:
        rows = (choices // job.ids.shape[1]).tolist()
        places = {row: place for place, row in enumerate(dict.fromkeys(rows))}
        experts = job.ids.ravel()[choices].tolist()
        guesses = []
        if job.guesses:
            owners = self.members.owners[self._counts[job.layer + 1]]
            guesses = [expert for expert in job.guesses if owners.get(expert) is member]
        return Call(
            job.layer,
            job.prefill,
            job.steady,
            job.activation,
            x=job.x[list(places)].tobytes(),
            rows=[places[row] for row in rows],
            experts=experts,
            biases=b"" if job.biases is None else job.biases[sorted(set(experts))].tobytes(),
            guesses=guesses[:MOST_CHOICES],
        )

    def _nobody_has(self, experts: list[int]) -> ComputeError:
        if not self.members.has_scheduler:
            return ComputeError("the cluster has ended: run `colibri cluster start` again")
        return ComputeError(
            f"no machine of the cluster has the experts {_some(experts)}, "
            f"which are in {_some(self._shards_of(experts))}{self._losses()}. "
            "Run `colibri cluster join` on a machine that has them"
        )

    def _losses(self) -> str:
        return "".join(f"; the worker at {at} {why}" for at, why in self.members.lost.items())


def _pieces(choices: Choices) -> deque[Choices]:
    return deque(choices[at : at + MOST_CHOICES] for at in range(0, len(choices), MOST_CHOICES))


def _some(items: Sequence[object]) -> str:
    if len(items) > 4:
        return f"{items[0]} to {items[-1]} ({len(items)} in all)"
    return ", ".join(map(str, items))
