import json

import pytest

from colibri_py.errors import CheckpointError
from colibri_py.files import read_json
from colibri_py.weights.config import Config, stop_ids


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
    assert [config.size(key) for key in ("both", "null", "top")] == [1, 3, 4]


def test_defaults_stand_in_only_for_absent_values(tmp_path):
    config = write_config(tmp_path, null=None, zero=0, off=False, empty=[], blank="")
    assert not config.has("null")
    assert config.size("null", 7) == 7
    assert config.size("zero", 7, minimum=0) == 0
    assert config.number("zero", 1.5) == 0
    assert config.flag("off", True) is False
    assert config.integers("empty", [1]) == []
    assert config.text("blank", "x") == ""


@pytest.mark.parametrize(
    ("getter", "value"),
    [
        *(("size", value) for value in (0, -1, 1.5, True, "8")),
        *(("number", value) for value in (float("nan"), float("inf"), True, "1")),
        ("flag", 1),
        ("text", 1),
        ("integers", 1),
        ("integers", [1, 2.5]),
        ("section", [1]),
    ],
)
def test_a_wrong_value_is_named_with_its_key_and_file(tmp_path, getter, value):
    with pytest.raises(CheckpointError) as caught:
        getattr(write_config(tmp_path, key=value), getter)("key")
    assert f"config.json: key is {json.dumps(value)}: need" in str(caught.value)


def test_a_section_does_not_inherit(tmp_path):
    section = write_config(tmp_path, heads=8, linear={"dim": 4}).section("linear")
    assert section.size("dim") == 4
    with pytest.raises(CheckpointError, match=r"linear\.heads is missing"):
        section.size("heads")


def test_stop_ids_are_gathered_from_everywhere(tmp_path):
    write_config(tmp_path)
    assert stop_ids(tmp_path) == set()
    write_config(tmp_path, eos_token_id=0, text_config={"eos_token_id": [1, 2]})
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    assert stop_ids(tmp_path) == {0, 1, 2, 3}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(CheckpointError, match=r"generation_config\.json: eos_token_id"):
        stop_ids(tmp_path)
