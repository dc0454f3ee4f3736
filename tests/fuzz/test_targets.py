import random
from pathlib import Path

import pytest

from tests.fuzz.json_mutation import mutate_json
from tests.fuzz.targets import TARGETS

FAILURES = Path(__file__).with_name("failures")


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_accepted_and_past_failures_stay_mended(tmp_path, name):
    target = TARGETS[name](tmp_path)
    assert target.seeds
    for seed in target.seeds:
        target.read(seed)
    for path in sorted(FAILURES.glob(f"{name}/*")):
        target.survive(path.read_bytes())


def test_mutations_of_json_differ():
    mutated = {mutate_json(b'{"a": [1, 2]}', random.Random(seed)) for seed in range(20)}
    assert len(mutated) > 10
    assert mutate_json(b"{", random.Random(0)) is None
