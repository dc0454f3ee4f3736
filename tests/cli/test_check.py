import hashlib
import json
import os
import shutil

from colibri_py.hub.locate import locate
from tests.cli.command import assert_fails, colibri, succeed
from tests.support.mock_hub import HUB_ID, mock_hub


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def complaints(*arguments):
    process = colibri("check", *arguments)
    assert (process.returncode, process.stderr) == (1, "")
    assert "FAILED" in process.stdout
    return process.stdout


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_whole_models_pass(tiny_k3, tiny_granite):
    for folder in (tiny_k3, tiny_granite):
        assert f"PASSED: {folder} has every tensor" in succeed("check", folder).stdout


def test_each_missing_or_short_shard_is_named(bare_k3):
    lost, short, moved, *_ = shards(bare_k3)
    lost.unlink()
    os.truncate(short, short.stat().st_size - 1)
    other = bare_k3.parent / "other"
    other.mkdir()
    shutil.move(moved, other)
    found = complaints(bare_k3, "--dir", other)
    assert f"{lost} is missing" in found
    assert f"{short} is incomplete" in found
    assert moved.name not in found


def test_each_missing_tensor_is_named(bare_k3):
    lost = ["input_layernorm.weight", "self_attn.o_proj.weight", "experts.3.w2.weight_scale"]
    shard = shards(bare_k3)[1]
    content = shard.read_bytes()
    for name in lost:
        content = content.replace(name.encode(), name.upper().encode())
    shard.write_bytes(content)
    *lines, _verdict = complaints(bare_k3).splitlines()
    for line, name in zip(lines, lost, strict=True):
        assert line.startswith(f"{shard} has no tensor model.layers.1.") and line.endswith(name)


def test_a_pruned_layer_is_not_held_to_the_config(bare_k3):
    config = json.loads((bare_k3 / "config.json").read_text())
    config["text_config"]["num_experts"] *= 2
    (bare_k3 / "config.json").write_text(json.dumps(config))
    succeed("check", bare_k3)


def test_deep_uses_the_records_of_a_local_dir(bare_k3):
    good, bad, *others = shards(bare_k3)
    records = bare_k3 / ".cache" / "huggingface" / "download"
    records.mkdir(parents=True)
    for shard in (good, bad):
        digest = hashlib.sha256(shard.read_bytes()).hexdigest()
        (records / f"{shard.name}.metadata").write_text(f"{'0' * 40}\n{digest}\n1.5\n")
    flip_last_byte(bad)
    found = complaints(bare_k3, "--deep")
    assert f"{bad} is damaged" in found
    assert f"1 match, 1 do not, {len(others)} unknown" in found


def test_a_hub_id_is_checked_in_the_cache_and_never_downloaded(tiny_k3, tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.files = {path.name: path.read_bytes() for path in tiny_k3.iterdir()}
        assert_fails(colibri("check", HUB_ID), "nor in the Hugging Face cache")
        assert hub.requests == 0
        lost, bad, *others = shards(locate(HUB_ID))
        hub.requests = 0
        lost.unlink()
        flip_last_byte(bad)
        found = complaints(HUB_ID, "--deep")
        assert hub.requests == 0
    assert f"{lost} is missing" in found
    assert f"{bad} is damaged" in found
    assert f"{len(others)} match, 1 do not, 0 unknown" in found
