"""Sets memory aside for a draft model and a prediction head. The model gets what they leave."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from colibri_py.errors import CheckpointError, ComputeError, InputError
from colibri_py.memory.budget import Budget, size_text
from colibri_py.memory.footprint import Footprint
from colibri_py.memory.host_tier import HostTier
from colibri_py.memory.plan import (
    DRAFTING_REPLIES,
    FIRST_ROWS,
    HEAD_ROWS,
    DraftPlan,
    HeadPlan,
    Plan,
)
from colibri_py.memory.planner import ASSURED_CONTEXT, context_limit, make_plan
from colibri_py.models.families import Architecture, stored_head
from colibri_py.nn.head import Head
from colibri_py.options import Settings
from colibri_py.runtime.state_layout import most_pages
from colibri_py.weights.layouts import lay_out
from colibri_py.weights.source import Source
from colibri_py.weights.sources.container import CONFIG_KEY

_DRAFT_BITS = 8  # the most: more would slow a draft model, and hardly change its guesses
_DRAFT_ROWS = 8  # of a VERIFY pass, by which a draft model that cannot rewind guesses
_KEPT_SHARE = 0.9  # of the model's weights in memory and of its context, beside a head
_DRIVE_SLOWNESS = 10  # against memory
_CPU_STEP_COST, _GPU_STEP_COST = 0.02, 0.06  # of a step that reads nothing, in the model's passes


class Described(NamedTuple):
    model: Architecture
    source: Source


def plan_with_drafters(
    plan_within: Callable[[Budget], Plan],
    budget: Budget,
    settings: Settings,
    main: Described,
    draft: Described | None,
) -> Plan:
    """A draft model must fit. A head is taken only if it costs the model little."""
    if settings.no_draft:
        return plan_within(budget)
    if draft is None:
        plan = plan_within(budget)
    else:
        own = _plan_draft(draft, main, settings, budget)
        size = own.trunk_bytes + own.shared_bytes
        budget = budget._replace(own=budget.own - size, drafting=size)
        plan = plan_within(budget)
        cost = _step_cost(_token_bytes(draft, own), main, plan, budget)
        plan = replace(plan, draft=DraftPlan(own, cost), formats=plan.formats | own.formats)
    if settings.mtp and (head := stored_head(*main)):
        with suppress(CheckpointError, ComputeError, InputError):
            return _with_head(plan, head, main, plan_within, budget)
    return plan


def _plan_draft(draft: Described, main: Described, settings: Settings, budget: Budget) -> Plan:
    """All in memory, with state for the context that the model itself is assured of."""
    model, source = draft
    limits = (context_limit(each, of.config, None)[0] for each, of in (draft, main))
    context = min(settings.ctx or ASSURED_CONTEXT, *limits)
    bits = None if source.config.has(CONFIG_KEY) else min(settings.bits or _DRAFT_BITS, _DRAFT_BITS)
    asked = Settings(
        bits=bits,
        exact=settings.exact,
        cache_bits=settings.cache_bits,
        chunk=min(FIRST_ROWS, context),
        ctx=context,
    )
    plan = make_plan(model, source, asked, budget._replace(own=2**62, host=0))
    state = plan.state_bytes + (DRAFTING_REPLIES - 1) * plan.first_state_bytes
    shared = plan.expert_bytes + state + plan.scratch_bytes + _DRAFT_ROWS * plan.verified_row_bytes
    if plan.trunk_bytes + shared > budget.own:
        raise ComputeError(
            f"the draft model {source.name} needs {size_text(plan.trunk_bytes + shared)} of memory "
            f"with a context of {context:,}, but only {size_text(budget.own)} are free"
        )
    return replace(plan, shared_bytes=shared)


def _with_head(
    plan: Plan, head: Head, main: Described, plan_within: Callable[[Budget], Plan], budget: Budget
) -> Plan:
    """Or `plan` as it is. The head holds the same share of its experts as the model does."""
    shared = [*dict.fromkeys([head.vocabulary.embedding, head.vocabulary.head])]
    manifest = replace(head.manifest, trunk=[*shared, *head.manifest.trunk])
    alone = Described(main.model._replace(network=head, manifest=manifest), main.source)
    context = plan.context + HEAD_ROWS
    needs = Footprint(*alone, plan.bits, context, page_bits=plan.cache_bits, on_gpu=budget.on_gpu)
    slots, host = None, HostTier()
    if plan.cache_slots is not None:
        needs.expect_streaming()
        slots = max(1, int(_held_share(plan) * sum(each.count for each in manifest.experts)))
        if plan.host.cache_slots is None:
            host = HostTier(expert_bytes=needs.expert_bytes, cache_slots=None)
    (window,) = needs.state.windows
    pages = DRAFTING_REPLIES * most_pages(window, context, HEAD_ROWS)
    own = HeadPlan(
        trunk_bytes=needs.trunk_bytes - sum(needs.layouts.matrices[each].size for each in shared),
        expert_bytes=needs.expert_bytes,
        slot_bytes=needs.slot_bytes,
        cache_slots=slots,
        host=host,
        pages=pages,
        state_bytes=pages * needs.state.page_bytes,
        scratch_bytes=2 * needs.scratch_bytes(HEAD_ROWS),  # with those of shorter passes
        step_cost=_step_cost(_token_bytes(alone, plan), main, plan, budget),
    )
    if own.size > budget.own or host.held_bytes > budget.host:
        return plan
    left = budget._replace(own=budget.own - own.size, host=budget.host - host.held_bytes)
    beside = plan_within(left)
    if not _loses_little(plan, beside):
        return plan
    return replace(beside, head=own, draft=plan.draft, formats=plan.formats | needs.layouts.formats)


def _loses_little(before: Plan, after: Plan) -> bool:
    """Nothing starts to stream, and prompts are cut as they were."""

    def kind(plan: Plan) -> tuple[object, ...]:
        tiers = plan.cache_slots is None, plan.host.cache_slots is None
        return plan.chunk, *tiers, plan.streamed_layers > 0, plan.disk_trunk_bytes > 0

    def sizes(plan: Plan) -> tuple[int, ...]:
        return plan.held_bytes, plan.host.held_bytes, plan.context

    pairs = zip(sizes(before), sizes(after), strict=True)
    return kind(before) == kind(after) and all(new >= _KEPT_SHARE * old for old, new in pairs)


def _step_cost(token_bytes: float, main: Described, plan: Plan, budget: Budget) -> float:
    whole = _token_bytes(main, plan) + (_DRIVE_SLOWNESS - 1) * plan.disk_trunk_bytes
    return token_bytes / whole + (_GPU_STEP_COST if budget.on_gpu else _CPU_STEP_COST)


def _token_bytes(described: Described, plan: Plan) -> float:
    """What a token reads, with experts that are not held counted for their time."""
    model, source = described
    matrices, experts, _ = lay_out(model.manifest, source, plan.bits)
    vocabulary = model.network.vocabulary
    if vocabulary.embedding is not vocabulary.head:
        del matrices[vocabulary.embedding]
    routed = sum(entry.top_k * group.size for entry, group in experts.items())
    slowness = 1 + (_DRIVE_SLOWNESS - 1) * (1 - _held_share(plan))
    return sum(held.size for held in matrices.values()) + slowness * routed


def _held_share(plan: Plan) -> float:
    return min(1, plan.held_expert_bytes / plan.expert_bytes) if plan.expert_bytes else 1
