import inspect

import numpy as np
import pytest

import colibri_py
from colibri_py.options import Sampling, Settings, options_of, sampling_fields

BAD_VALUES = {
    Settings: {
        "backend": ["tpu", None],
        "bits": [5, "8", 8.0],
        "exact": ["yes"],
        "threads": [0, 1.5, True, 1025],
        "dirs": ["folder", None],
        "chunk": [0],
        "ctx": [-1],
        "expert_cache": [-0.1, float("nan"), float("inf"), "1"],
    },
    Sampling: {
        "max_tokens": [0, 2.5],
        "temperature": [-1, float("nan"), "hot", 10**400],
        "top_k": [-1],
        "top_p": [1.1, -0.1],
        "min_p": [2],
        "seed": [-1, "a"],
        "stop": ["", ["a", ""], [1], 5],
    },
}


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (owner, name, value)
        for owner, fields in BAD_VALUES.items()
        for name, values in fields.items()
        for value in values
    ],
)
def test_a_bad_value_is_refused_by_name(owner, name, value):
    with pytest.raises(colibri_py.InputError, match=f"^{name} must be"):
        owner(**{name: value})


def test_numpy_numbers_pass():
    assert Settings(bits=np.int8(4), ctx=np.uint64(9), ram=np.float16(2)).ctx == 9
    assert Sampling(top_k=np.int32(3), seed=np.uint8(1), top_p=np.float32(0.5)).top_k == 3


def test_a_request_body_cannot_choose_its_owner():
    body = {"model": "any", "owner": "ann", "min_p": 0.5, "seed": None, "temperature": 0}
    assert sampling_fields(body) == {"min_p": 0.5, "temperature": 0}


def test_load_takes_every_setting_with_its_default():
    parameters = inspect.signature(colibri_py.load).parameters
    for field in options_of(Settings).values():
        # An engine alone takes no snapshots, so it leaves no room for them unless asked.
        assert parameters[field.name].default == (field.name == "reuse" or field.default)
