"""Which drafters a loaded model has."""

from functools import partial

from colibri_py.engine import Engine
from colibri_py.generate.drafting.chain import Pace
from colibri_py.generate.drafting.draft_model import DraftModel
from colibri_py.generate.drafting.gate import DrafterMaker, Gate, copies
from colibri_py.generate.drafting.head import HeadDrafter
from colibri_py.options import Settings


def gate_for(engine: Engine, settings: Settings) -> Gate | None:
    if settings.no_draft:
        return None
    makers: list[DrafterMaker] = [copies]
    if engine.head:
        makers.append(partial(HeadDrafter, engine, Pace()))
    if engine.draft:
        makers.append(DraftModel(engine, reuse=settings.reuse))
    return Gate(engine, makers)
