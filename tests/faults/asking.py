"""What the tests of faults share."""

import colibri_py
from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from tests.engine.running import fixed_bytes, prompt
from tests.support.building import from_files

PROMPT = prompt(9)
CONTEXT = 32


def load(folder, **settings):
    """On the defaults, but for a short context and the CPU, whose failures the tests plant."""
    return colibri_py.load(folder, **{"backend": "cpu", "ctx": CONTEXT} | settings)


def answer(model, ids=PROMPT, **options):
    """A sampled reply, which resumes from any snapshot, and the bytes of fresh logits."""
    reply = model.generate(ids, max_tokens=4, temperature=1, seed=0, **options)
    return reply.ids, model.logits(ids).tobytes()


def right_answer(folder, ids=PROMPT, **settings):
    with load(folder, **settings) as model:
        return answer(model, ids)


def stream_the_trunk(monkeypatch, folder, bits):
    """Leave later loads so little memory that most layers stay on disk."""
    needs = Footprint(*from_files(folder), bits, CONTEXT, page_bits=32)
    room = Budget(int(0.75 * fixed_bytes(needs, CONTEXT)))
    monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: room)
