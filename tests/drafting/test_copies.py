"""Finding what a reply is copying."""

import random

import pytest

from colibri_py.generate.drafting.copies import Copies
from colibri_py.generate.drafting.runs import Runs

TEXT = list(range(100, 400))


def following(prompt, reply):
    ids = list(prompt)
    copies = Copies(ids)
    for token in reply:
        ids.append(token)
        copies.chances(0)
    return copies


def test_nothing_is_offered_without_a_match_of_two():
    assert following(TEXT, [7, 150]).chances(4) == []


@pytest.mark.parametrize("split", [0, 1, 3], ids="{} in the prompt".format)
def test_a_match_is_continued(split):
    match = [150, 151, 152, 153]
    assert following(TEXT + match[:split], match[split:]).propose(3) == [154, 155, 156]


def test_the_longest_match_wins_and_then_the_latest():
    prompt = [1, 2, 3, 4, 50, 9, 3, 4, 60, 8, 3, 4, 70, 0]
    assert following(prompt, [1, 2, 3, 4]).propose(1) == [50]
    assert following(prompt, [5, 3, 4]).propose(1) == [70]


def test_a_copy_that_reaches_the_end_repeats_itself():
    assert following([5], [1, 2, 3, 1, 2]).propose(7) == [3, 1, 2, 3, 1, 2, 3]


def test_a_longer_match_is_likelier_to_hold():
    short, long = (following(TEXT, TEXT[50 : 50 + n]).chances(8) for n in (2, 60))
    assert short == sorted(short)
    assert short[0] < short[-1] < long[0]


def test_a_copy_resumes_at_the_first_token_after_an_edit():
    elsewhere = [7, 142, 0]
    copies = following(TEXT + elsewhere, [*TEXT[:40], 7, 142])
    assert copies.propose(2) == [143, 144]


def test_it_learns_that_short_matches_fail():
    rng = random.Random(0)
    noise = [rng.randrange(30) for _ in range(3000)]
    fresh, taught = following([90, 91, 92], [90, 91]), following([90, 91, 92], [*noise, 90, 91])
    assert taught.chances(1)[0] < 0.15 < fresh.chances(1)[0]


def test_runs_are_found_after_the_tables_have_grown():
    ids = [random.Random(n).randrange(50_000) for n in range(9000)]
    ids += ids[20:40]
    runs = Runs(ids, 10)
    ends = [runs.add() for _ in ids[10:]]
    assert 40 in ends[-1]


def test_a_token_reads_no_more_of_a_long_context_than_of_a_short_one():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1 if isinstance(index, int) else len(range(len(self))[index])
            return super().__getitem__(index)

    def reads(length):
        ids = Counting([1, 2, 3] * (length // 3))
        copies = Copies(ids)
        ids.reads = 0
        for token in [1, 2, 3, 9] * 25:
            ids.append(token)
            copies.chances(8)
        return ids.reads

    assert 0 < reads(300_000) <= reads(300)
