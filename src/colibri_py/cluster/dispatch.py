"""A layer's choices go to their owners, and to other holders if an owner is lost."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from colibri_py.cluster.members import LEAST_DEADLINE_S, LostError, Member, Members
from colibri_py.cluster.messages import MOST_CHOICES, Call
from colibri_py.errors import ComputeError
from colibri_py.runtime.tensor import Floats

_CALLS_UNDER_WAY = 2  # to one owner: it works on one while the other crosses the link
_SPARE_ROUNDS = 2  # beyond one for each worker
_DEADLINE_FACTOR = 20  # times what a call's work took when the owner measured itself

Choices = list[int]  # each is row * top_k + rank


class Job(NamedTuple):
    """One layer's work. The first four are as in `Call`."""

    layer: int
    prefill: bool
    steady: bool
    activation: tuple[int, float, float]
    x: Floats
    ids: list[int]  # the expert of each choice
    biases: Floats | None
    guesses: list[int]
    shares_with_cpu: bool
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
        count, waiting = self._counts[job.layer], list(range(len(job.ids)))
        for _ in range(len(self.members.present) + _SPARE_ROUNDS):
            if len(self.members.owners[count]) < count:
                await self.require_all()
            owners, shares = self.members.owners[count], defaultdict(list)
            for choice in sorted(waiting, key=job.ids.__getitem__):  # so each expert is read once
                shares[owners[job.ids[choice]]].append(choice)
            lanes = []
            for member, choices in shares.items():
                pieces = _pieces(choices)
                under_way = min(_CALLS_UNDER_WAY, len(pieces))
                lanes += [self._serve(member, job, pieces) for _ in range(under_way)]
            left = await asyncio.gather(*lanes)
            waiting = [choice for pieces in left for piece in pieces for choice in piece]
            if not waiting:
                return
        raise ComputeError(f"the cluster keeps losing its workers{self._losses()}")

    async def _serve(self, member: Member, job: Job, pieces: deque[Choices]) -> list[Choices]:
        """Returns the pieces that it could not get done."""
        while pieces:
            choices = pieces.popleft()
            work_s = len(choices) * member.pace.compute_s
            work_s += min(len(choices), self._counts[job.layer]) * member.pace.read_s
            within_s = LEAST_DEADLINE_S + _DEADLINE_FACTOR * work_s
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
            outputs = np.frombuffer(reply["outputs"], np.float32)
            job.outputs[choices] = outputs.reshape(len(choices), -1)
            self.counters.update(reply["counts"])
            self.counters[f"calls to {member.address}"] += 1
        return []

    def _call(self, member: Member, job: Job, choices: Choices) -> Call:
        top_k = len(job.ids) // len(job.x)
        rows = [choice // top_k for choice in choices]
        places = {row: place for place, row in enumerate(dict.fromkeys(rows))}
        experts = [job.ids[choice] for choice in choices]
        guesses = []
        if job.guesses:
            owners = self.members.owners[self._counts[job.layer + 1]]
            guesses = [expert for expert in job.guesses if owners.get(expert) is member]
        return Call(
            job.layer,
            job.prefill,
            job.steady,
            job.activation,
            x=b"".join(job.x[row].data for row in places),
            rows=[places[row] for row in rows],
            experts=experts,
            biases=b"" if job.biases is None else job.biases[sorted(set(experts))].tobytes(),
            guesses=guesses[:MOST_CHOICES],
            shares_with_cpu=job.shares_with_cpu,
        )

    def _nobody_has(self, experts: list[int]) -> ComputeError:
        if not self.members.has_scheduler:
            return ComputeError("the cluster has ended: run `colibri cluster start` again")
        return lacking(experts, self._shards_of(experts), self._losses())

    def _losses(self) -> str:
        return "".join(f"; the worker at {at} {why}" for at, why in self.members.lost.items())


def lacking(experts: list[int], shards: list[str], losses: str = "") -> ComputeError:
    return ComputeError(
        f"no machine of the cluster has the experts {_some(experts)}, "
        f"which are in {_some(shards)}{losses}. "
        "Run `colibri cluster join` on a machine that has them"
    )


def _pieces(choices: Choices) -> deque[Choices]:
    return deque(choices[at : at + MOST_CHOICES] for at in range(0, len(choices), MOST_CHOICES))


def _some(items: Sequence[object]) -> str:
    if len(items) > 4:
        return f"{items[0]} to {items[-1]} ({len(items)} in all)"
    return ", ".join(map(str, items))
