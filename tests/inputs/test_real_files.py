"""Files as people really have them give the same answer as clean ones."""

import codecs
import json
import shutil

import pytest

from tests.cli.command import succeed
from tests.inputs.using import QUICK, answer, edit_json, invoke, outcome, refusal
from tests.text.vocabularies import TEMPLATE

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4567\n"


@pytest.fixture(scope="module")
def clean(tiny_granite):
    return answer(tiny_granite)


def save_as_on_windows(folder):
    for path in folder.iterdir():
        if path.suffix != ".safetensors":
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))


def test_byte_order_marks_crlf_extra_keys_and_nulls(folder, clean):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for path in folder.glob("*config.json"):
        edit_json(path, extra={"a": [None]}, text_config=None, head_dim=None, chat_template=None)
    save_as_on_windows(folder)
    assert answer(folder) == clean


def test_a_flattened_k3_from_windows_with_and_without_its_index(tiny_k3, tmp_path):
    expected = answer(tiny_k3)
    folder = shutil.copytree(tiny_k3, tmp_path / "k3")
    config = json.loads((folder / "config.json").read_text())
    inner = config.pop("text_config")
    (folder / "config.json").write_text(json.dumps(config | inner, indent=1))
    save_as_on_windows(folder)
    assert answer(folder) == expected
    (folder / "model.safetensors.index.json").unlink()
    assert answer(folder) == expected


def test_a_cache_of_symlinks_and_its_parent(folder, tmp_path, clean):
    root = tmp_path / "models--owner--name"
    current, old = root / "snapshots" / "bbb", root / "snapshots" / "aaa"
    current.mkdir(parents=True)
    blobs = folder.rename(root / "blobs")
    for number, path in enumerate(list(blobs.iterdir())):
        (current / path.name).symlink_to(f"../../blobs/{number}")
        path.rename(blobs / str(number))
    assert answer(current / "config.json") == answer(root) == clean

    old.mkdir()
    (old / "config.json").write_text("{}")
    assert "several revisions" in refusal(root)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text("bbb")
    assert answer(root) == clean


def test_spaces_accents_and_home_in_every_folder(folder, tmp_path, monkeypatch):
    expected = answer(folder, "--bits", 8)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "où [2]").mkdir()
    (folder / "model.safetensors").rename(tmp_path / "où [2]" / "model.safetensors")
    folder.rename(tmp_path / "mon modèle")
    options = "--dir", "~/où [2]", "--cache-dir", "~/prêt 1", "--state-dir", "~/état 1"
    assert answer("~/mon modèle/config.json", "--bits", 8, *options) == expected
    assert invoke("check", "~/mon modèle", "--dir", "~/où [2]").exit_code == 0
    assert (tmp_path / "état 1").is_dir()
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize("words", ["check --dir", "run Hi --cache-dir", "run Hi --state-dir"])
def test_the_home_of_nobody(folder, words):
    command, *options = words.split()
    message = invoke(command, folder, *options, "~no-such-user/x").stderr
    assert "~no-such-user/x" in message
    assert "does not exist" in message


def test_stray_files_in_a_read_only_folder(folder, clean):
    for name in ("._model.safetensors", ".coli_usage", "model.safetensors.incomplete", ".DS_Store"):
        (folder / name).write_bytes(b"\0\5\26\7")
    folder.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    assert answer(folder) == clean
    assert invoke("check", folder).exit_code == 0
    assert {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())} == before
    folder.chmod(0o755)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_stdin_with_a_byte_order_mark(tiny_granite, clean, encoding):
    assert answer(tiny_granite, prompt="-", stdin="\ufeffHé\r\n".encode(encoding)) == clean


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_piped_chat_with_a_byte_order_mark(tiny_granite, encoding):
    lines = "/reset\nHé\n\N{GURMUKHI LETTER UU}?\n"  # in UTF-16, that letter is two newline bytes
    plain = invoke("chat", tiny_granite, *QUICK, stdin=lines.encode())
    marked = "\ufeff" + lines.replace("\n", "\r\n")
    result = invoke("chat", tiny_granite, *QUICK, stdin=marked.encode(encoding))
    assert (result.exit_code, result.stdout) == (0, plain.stdout)
    assert result.stderr.count("reply: ") == 2


def test_an_ascii_locale(folder, tmp_path):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    folder = folder.rename(tmp_path / "modèle")
    options = "--bits", 8, "--system", "ça", "--expert-cache", 0, "--state-dir", tmp_path / "état"
    process = succeed("run", folder, "Hé", *QUICK, *options, "--json", env=ascii_only)
    assert outcome(process.stdout) == answer(folder, *options)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "tokenizer.json", "tiktoken.model", "chat_template.jinja"]
)
def test_a_git_lfs_pointer_is_called_one(folder, name):
    (folder / name).write_text(LFS_POINTER)
    assert f"{name} is a Git LFS pointer" in refusal(folder)


@pytest.mark.parametrize(
    "name",
    ["generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"],
)
def test_a_link_whose_blob_is_gone_is_not_passed_over(folder, name):
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../../blobs/gone")
    assert f"{name} is missing" in refusal(folder)
