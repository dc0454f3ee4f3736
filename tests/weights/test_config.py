import json
from typing import Annotated

import pytest

from colibri_py.errors import CheckpointError
from colibri_py.files import read_json
from colibri_py.models.stop_ids import stop_ids
from colibri_py.weights.config import Config
from colibri_py.weights.config_schema import (
    ConfigSchema,
    Count,
    Integer,
    Items,
    Section,
    Size,
    spelled,
)


class Inner(Section):
    heads: Size


class Keys(ConfigSchema):
    size: Size = 7
    count: Count = 7
    number: float = 1.5
    flag: bool = True
    text: str = "x"
    integers: Items[Integer] | None = None
    section: Inner | None = None
    renamed: Annotated[Size, spelled("new_name", "old_name")] = 7


def write_config(folder, **content):
    (folder / "config.json").write_text(json.dumps(content))
    return Config.read(folder)


def test_json_may_begin_with_a_byte_order_mark(tmp_path):
    (tmp_path / "a.json").write_text('{"é": 1}', encoding="utf-8-sig")
    assert read_json(tmp_path / "a.json") == {"é": 1}


@pytest.mark.parametrize("content", [None, b"", b"{", b"[1]", b"\xff\xfe"])
def test_bad_json_names_its_file(tmp_path, content):
    if content is not None:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"a\.json"):
        read_json(tmp_path / "a.json")


def test_text_config_comes_first_but_not_for_the_model_type(tmp_path):
    inner = {"model_type": "inner", "both": 1, "null": None}
    config = write_config(tmp_path, model_type="outer", both=2, null=3, top=4, text_config=inner)
    assert config.model_type == "outer"
    assert [config.values[key] for key in ("both", "null", "top")] == [1, 3, 4]


def test_defaults_stand_in_only_for_absent_values(tmp_path):
    falsy = {"count": 0, "number": 0, "flag": False, "integers": [], "text": ""}
    config = Keys.of(write_config(tmp_path, size=None, **falsy))
    assert config.size == 7
    assert {key: getattr(config, key) for key in falsy} == falsy


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("size", value) for value in (0, -1, 1.5, True, "8")),
        *(("number", value) for value in (float("nan"), float("inf"), True, "1")),
        ("flag", 1),
        ("text", 1),
        ("integers", 1),
        ("section", [1]),
        ("old_name", 0),
    ],
)
def test_a_wrong_value_is_named_with_its_key_and_file(tmp_path, key, value):
    with pytest.raises(CheckpointError) as caught:
        Keys.of(write_config(tmp_path, **{key: value}))
    assert f"config.json: {key} is {json.dumps(value)}: need" in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"integers": [1, 2.5]}, r"integers\[1\] is 2\.5: need an integer"),
        ({"integers": [1] * 4097}, "the limit is 4,096 items"),
        ({"heads": 8, "section": {"dim": 4}}, r"section\.heads is missing"),
        ({"text_config": 3}, "text_config is 3: need an object"),
    ],
)
def test_a_fault_inside_a_value_is_named_by_its_path(tmp_path, content, message):
    with pytest.raises(CheckpointError, match=message):
        Keys.of(write_config(tmp_path, **content))


def test_a_later_refusal_spells_the_key_as_the_file_does(tmp_path):
    for content, shown in ({"old_name": 3}, "old_name is 3"), ({}, "new_name is 7"):
        refusal = Keys.of(write_config(tmp_path, **content)).refuse("renamed", "it is odd")
        assert str(refusal).endswith(f"config.json: {shown}: it is odd")


def test_stop_ids_are_gathered_from_everywhere(tmp_path):
    write_config(tmp_path, model_type="kimi_k3")
    assert stop_ids(tmp_path) == set()
    write_config(
        tmp_path, model_type="kimi_k3", eos_token_id=0, text_config={"eos_token_id": [1, 2]}
    )
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    assert stop_ids(tmp_path) == {0, 1, 2, 3}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(CheckpointError, match=r"generation_config\.json: eos_token_id"):
        stop_ids(tmp_path)
