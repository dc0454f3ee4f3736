import dataclasses
import inspect
import typing

import pytest

import colibri_py
from colibri_py.options import Sampling, SamplingOptions, Settings

BAD_VALUES = {
    Settings: {
        "backend": ["tpu", None],
        "bits": [5, "8", 8.0],
        "exact": ["yes"],
        "threads": [0, 1.5, True],
        "chunk": [0],
        "ctx": [-1],
        "expert_cache": [-0.1, float("nan"), float("inf"), "1"],
    },
    Sampling: {
        "max_tokens": [0, 2.5],
        "temperature": [-1, float("nan"), "hot"],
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


def test_load_takes_every_setting_with_its_default():
    parameters = inspect.signature(colibri_py.load).parameters
    for field in dataclasses.fields(Settings):
        # An engine alone takes no snapshots, so it leaves no room for them unless asked.
        assert parameters[field.name].default == (field.name == "reuse" or field.default)


def test_the_typed_keywords_are_the_decoding_fields():
    assert typing.get_type_hints(SamplingOptions) == typing.get_type_hints(Sampling)
