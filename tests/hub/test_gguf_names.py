"""Which GGUF file a name on this machine means."""

import pytest

from colibri_py.errors import CheckpointError
from colibri_py.hub.locate import locate
from colibri_py.hub.names import HubName, hub_name, own_paths, short_name
from colibri_py.hub.quantizations import choose, quantizations

SIDE_FILES = [
    "mmproj-F16.gguf",
    "M.mmproj-Q8_0.gguf",
    "imatrix_unsloth.gguf",
    "M.imatrix.gguf",
    "mtp-M-Q8_0.gguf",
    "MTP/M-BF16.gguf",
    "._M-Q4_K_M.gguf",
]
REPOSITORY = {
    "M-Q4_K_M.gguf": 4 * 10**9,
    "M-Q4_K_S.gguf": 3 * 10**9,
    "M.i1-IQ2_XXS.gguf": 5 * 10**8,
    "M-Q6_K.gguf": 6 * 10**9,
    "M-Q6_K_L.gguf": 7 * 10**9,
    "M-Q4_K_M-draft.gguf": 10**8,
    "BF16/M-BF16.gguf": 16 * 10**9,
    "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf": 10**9,
    "UD-Q4_K_XL/M-UD-Q4_K_XL-00002-of-00002.gguf": 4 * 10**9,
} | dict.fromkeys(SIDE_FILES, 1)


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"GGUF\3" + bytes(19))
    return folder / names[0]


@pytest.mark.parametrize(
    ("wanted", "file"),
    [
        ("q4_k_m", "M-Q4_K_M.gguf"),
        ("Q6_K", "M-Q6_K.gguf"),
        ("IQ2_XXS", "M.i1-IQ2_XXS.gguf"),
        ("i1-IQ2_XXS", "M.i1-IQ2_XXS.gguf"),
        ("UD-Q4_K_XL", "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf"),
        ("Q4_K_XL", "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf"),
        ("bf16", "BF16/M-BF16.gguf"),
        ("M-Q4_K_M-draft.gguf", "M-Q4_K_M-draft.gguf"),
    ],
)
def test_a_quantization_is_chosen_by_its_name(wanted, file):
    assert choose("repo", REPOSITORY, wanted).files[0] == file


@pytest.mark.parametrize("wanted", ["Q4_K", "Q4", "K_M", "F16", "Q8_0", "Q2_XXS"])
def test_part_of_a_name_or_a_side_files_matches_nothing(wanted):
    with pytest.raises(CheckpointError, match=f"has no quantization {wanted}: .*Q4_K_M"):
        choose("repo", REPOSITORY, wanted)


def test_several_are_listed_with_their_sizes():
    with pytest.raises(CheckpointError) as raised:
        choose("repo", REPOSITORY, None)
    assert str(raised.value) == (
        "repo has several GGUF models: name one, as in repo:Q4_K_S. It has IQ2_XXS (500 MB), "
        "Q4_K_S (3.0 GB), Q4_K_M (4.0 GB), UD-Q4_K_XL (5.0 GB), Q6_K (6.0 GB), Q6_K_L (7.0 GB), "
        "BF16 (16.0 GB)"
    )


def test_each_listed_name_selects_its_model():
    files = ["a-Q8_0.gguf", "b-Q8_0.gguf", "old/b-Q8_0.gguf", "c.gguf", "Q2_K/d.gguf"]
    sizes = dict.fromkeys(files, 1)
    chosen = [choose("repo", sizes, model.name).files[0] for model in quantizations(sizes)]
    assert sorted(chosen) == sorted(files)
    with pytest.raises(CheckpointError, match="several GGUF models that match Q8_0"):
        choose("repo", sizes, "Q8_0")


@pytest.mark.parametrize("name", ["M-MTP-Q4_0.gguf", "M-Q4_0-imatrix.gguf", "sub/M.GGUF"])
def test_a_folder_with_one_model_needs_no_quantization(tmp_path, name):
    (tmp_path / "config.json").write_text("{}")
    model = make(tmp_path, name, *SIDE_FILES)
    assert locate(tmp_path) == model
    model.unlink()
    with pytest.raises(CheckpointError, match="has no GGUF model"):
        locate(tmp_path)


def test_safetensors_win_unless_a_quantization_is_named(tmp_path):
    model = make(tmp_path, "M-Q8_0.gguf", "model.safetensors")
    assert locate(tmp_path) == tmp_path
    assert locate(f"{tmp_path}:q8_0") == model
    model.unlink()
    with pytest.raises(CheckpointError, match="no GGUF files: leave out :Q8_0"):
        locate(f"{tmp_path}:Q8_0")


def test_any_part_leads_to_the_first_and_links_stay(tmp_path):
    parts = [tmp_path / f"M-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    for number, part in enumerate(parts):
        part.symlink_to(make(tmp_path, f"blobs/{number}"))
    assert locate(parts[1]) == parts[0]
    assert own_paths(parts[0]) == parts
    assert short_name(str(parts[1]), parts[0]) == "M-Q8_0"
    parts[0].unlink()
    with pytest.raises(CheckpointError, match=r"00001-of-00002\.gguf is missing"):
        locate(parts[1])


def test_a_file_is_known_by_its_magic(tmp_path):
    blob = make(tmp_path, "sha256-" + "0" * 64)
    assert locate(blob) == blob
    (tmp_path / "m.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(CheckpointError, match="Git LFS pointer"):
        locate(tmp_path / "m.gguf")


def test_a_mistyped_file_is_no_repository():
    with pytest.raises(CheckpointError, match=r"^models/m\.gguf is missing$"):
        locate("models/m.gguf")


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("o/m-GGUF", None),
        ("hf.co/o/m-GGUF:latest", None),
        ("hf.co/o/m-GGUF:Q8_0", "Q8_0"),
        ("https://huggingface.co/o/m-GGUF:Q8_0", "Q8_0"),
    ],
)
def test_a_repository_may_be_spelled_as_for_ollama(name, quantization):
    assert hub_name(name) == HubName("o/m-GGUF", quantization)
