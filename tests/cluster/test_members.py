"""A worker whose thread is stuck, while its loop still answers."""

import asyncio

import pytest

from colibri_py.cluster import members
from colibri_py.cluster.messages import Holding

IDENTITY = {"release": "1.0", "model": "k3", "samples": {}}


class Peer:
    """The scheduler and its one worker."""

    is_stuck = is_preparing = False

    async def identity(self, n_workers):
        return {"workers": {"there": {"name": "one", "held": [[2, [0, 1]]]}}}

    async def colibri_is_preparing(self):
        return self.is_preparing

    async def colibri_open(self, holding):
        while self.is_stuck:
            await asyncio.sleep(0.001)
        return {"pace": [0, 0, 2], "identity": IDENTITY}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    for name, seconds in ("_RETURN_S", 0.05), ("LEAST_DEADLINE_S", 0.05), ("_PING_PERIOD_S", 0.01):
        monkeypatch.setattr(members, name, seconds)


def members_of(peer):
    return members.Members(lambda address: peer, "first", IDENTITY, Holding(8, True, 0), [2])


@pytest.mark.parametrize(("is_preparing", "owned"), [(True, [0, 1]), (False, [])])
def test_a_new_worker_is_awaited_past_the_deadline_only_while_it_prepares(is_preparing, owned):
    async def run():
        peer = Peer()
        peer.is_stuck, peer.is_preparing = True, is_preparing
        asyncio.get_running_loop().call_later(0.5, setattr, peer, "is_stuck", False)
        known = members_of(peer)
        await known.admit_all()
        assert list(known.owners[2]) == owned

    asyncio.run(asyncio.wait_for(run(), 20))


def test_a_stuck_worker_is_not_awaited_for_ever_and_can_come_back():
    async def run():
        peer = Peer()
        known = members_of(peer)
        await known.admit_all()
        peer.is_stuck = True
        known.lose(known.present["one"], members.LostError("does not answer"))
        await known.admit_all()
        assert (known.owners, known.lost) == ({2: {}}, {"there": "does not answer"})
        peer.is_stuck = False
        await known.admit_all()
        assert (list(known.owners[2]), known.lost) == ([0, 1], {})

    asyncio.run(asyncio.wait_for(run(), 20))
