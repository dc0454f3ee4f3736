"""Which machine gets which experts."""

from collections import Counter

from colibri_py.cluster.assignment import Offer, Pace, assign

ALL = range(60)
EVEN = Pace(compute_s=0.001, read_s=0.01, cached=5)


def owned(**offers):
    return Counter(assign(len(ALL), offers, {}).values())


def test_equal_machines_get_equal_shares():
    assert owned(a=Offer(ALL, EVEN), b=Offer(ALL, EVEN)) == {"a": 30, "b": 30}


def test_a_faster_drive_gets_more():
    slow, fast = Pace(0, read_s=2, cached=0), Pace(0, read_s=1, cached=0)
    assert owned(slow=Offer(ALL, slow), fast=Offer(ALL, fast)) == {"slow": 20, "fast": 40}


def test_more_memory_gets_more():
    small, large = Pace(0, read_s=1, cached=0), Pace(0, read_s=1, cached=20)
    assert owned(small=Offer(ALL, small), large=Offer(ALL, large)) == {"small": 20, "large": 40}


def test_a_machine_gets_only_what_it_holds_and_the_others_make_up_for_it():
    owners = assign(60, {"whole": Offer(ALL, EVEN), "half": Offer(range(30), EVEN)}, {})
    assert owners == {expert: "half" if expert < 30 else "whole" for expert in ALL}


def test_what_nobody_holds_has_no_owner():
    assert set(assign(60, {"half": Offer(range(30), EVEN)}, {})) == set(range(30))


def test_a_loss_moves_only_the_lost_machines_experts():
    before = assign(60, dict.fromkeys("abc", Offer(ALL, EVEN)), {})
    after = assign(60, dict.fromkeys("ab", Offer(ALL, EVEN)), before)
    assert {before[expert] for expert in ALL if after[expert] != before[expert]} == {"c"}
    assert Counter(after.values()) == {"a": 30, "b": 30}
