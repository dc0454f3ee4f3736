"""Which files count as the parts of a repository's quantization."""

from types import SimpleNamespace

from colibri_py.hub.gguf_cache import Copy
from colibri_py.hub.quantizations import choose


def test_a_part_of_another_quantization_does_not_stand_in_by_its_name(tmp_path):
    names = [f"model-0000{part}-of-00002.gguf" for part in (1, 2)]
    sizes = {"Q4_0": 4, "Q8_0": 8}
    listing = {f"{kind}/{name}": size for kind, size in sizes.items() for name in names}
    snapshot = SimpleNamespace(folder=tmp_path / "snapshot", listing=lambda: listing)
    for name in names:
        (tmp_path / name).write_bytes(bytes(sizes["Q4_0"]))
    found = [Copy(snapshot, choose("a/b", listing, kind)).whole([tmp_path]) for kind in sizes]
    assert found == [tmp_path / names[0], None]
