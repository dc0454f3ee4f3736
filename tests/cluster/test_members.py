"""A worker whose thread is stuck, while its loop still answers."""

import asyncio

from colibri_py.cluster import members
from colibri_py.cluster.messages import Holding

IDENTITY = {"release": "1.0", "model": "k3", "samples": {}}


class Peer:
    """The scheduler and its one worker."""

    is_stuck = False

    async def identity(self, n_workers):
        return {"workers": {"there": {"name": "one"}}}

    async def ping(self):
        pass

    async def colibri_open(self, holding):
        if self.is_stuck:
            await asyncio.Event().wait()
        return {"held": [[2, [0, 1]]], "pace": [0, 0, 2], "identity": IDENTITY}


def test_a_stuck_worker_is_not_awaited_for_ever_and_can_come_back(monkeypatch):
    monkeypatch.setattr(members, "_RETURN_S", 0.05)

    async def run():
        peer = Peer()
        known = members.Members(lambda address: peer, "first", IDENTITY, Holding(8, True, 0), [2])
        await known.admit_all()
        peer.is_stuck = True
        known.lose(known.present["one"], members.LostError("does not answer"))
        await known.admit_all()
        assert (known.owners, known.lost) == ({2: {}}, {"there": "does not answer"})
        peer.is_stuck = False
        await known.admit_all()
        assert (list(known.owners[2]), known.lost) == ([0, 1], {})

    asyncio.run(asyncio.wait_for(run(), 20))
