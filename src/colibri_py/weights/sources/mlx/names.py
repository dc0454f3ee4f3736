"""Where mlx-lm has put what a release has under another name.

Nothing in a config says that a model was renamed, so each of these is tried if the release's own
name is missing. All names are as `text_name` gives them.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from colibri_py.weights.manifest import Array
from colibri_py.weights.matrices import Part

_RENAMED = {
    ".block_sparse_moe.gate.e_score": ".mlp.e_score",
    ".block_sparse_moe.": ".mlp.",
    "_conv1d.weight": "_conv.conv.weight",
    ".key_maps_transposed": ".embed_q",
    ".value_maps": ".unembed_out",
}
_ROLES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_SEPARATE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)")
_STACKED_EXPERTS = re.compile(r"(.+)\.(experts\.(?:gate_up|down)_proj|(?:in|out)put_linear)")
_THIRD = re.compile(r"(.+\.self_attn\.)([qkv])(_proj|_conv\.conv\.weight)")  # of Kimi K3's KDA


class Names(Protocol):
    """A checkpoint, or the names that its index lists."""

    def __contains__(self, name: str, /) -> bool: ...


class Place(NamedTuple):
    """One of the equal pieces that a module or a tensor has, one after another.

    Attributes:
        pieces: How many there are, or None if the first axis says.
    """

    name: str
    number: int = 0
    pieces: int | None = 1


def renamed(name: str) -> str:
    for release, own in _RENAMED.items():
        if release in name:
            return name.replace(release, own)
    return name


def possible_places(part: Part) -> Iterator[Place]:
    """Of the module that holds a matrix, in any family."""
    if match := _SEPARATE_EXPERT.fullmatch(part.name):
        block, expert, role = match.groups()
        yield Place(renamed(f"{block}.switch_mlp.{_ROLES.get(role, role)}"), int(expert), None)
    elif part.within and (match := _STACKED_EXPERTS.fullmatch(part.name)):
        expert, row = divmod(part.first_row, part.within[1])
        is_down = match[2].endswith(("down_proj", "output_linear"))
        role = "down" if is_down else "up" if row else "gate"
        for stack in ["experts"] if part.transposed else ["switch_mlp", "experts.switch_glu"]:
            yield Place(f"{match[1]}.{stack}.{role}_proj", expert, None)
    elif not part.within:
        yield from _whole_or_third(part.name)


def matrix_place(names: Names, part: Part) -> Place | None:
    """None unless the matrix is among `names`, and not as a release or a container has it."""
    if part.own_tensor in names:
        return None
    # gpt-oss's down keeps its name, but is no longer transposed. Only the parted gate shows that.
    if part.transposed and f"{part.name.rpartition('.')[0]}.gate_proj.weight" not in names:
        return None
    return next((place for place in possible_places(part) if f"{place.name}.weight" in names), None)


def array_place(names: Names, name: str) -> Place:
    """The name itself, if it is there or if nothing stands in for it."""
    others = () if name in names else _whole_or_third(name)
    return next((place for place in others if place.name in names), Place(name))


def parted(names: Names, array: Array) -> list[Array]:
    """The array itself, or for gpt-oss's biases those whose columns take turns in it."""
    experts, _, last = array.name.rpartition(".")
    if not last.endswith("_proj_bias") or f"{experts}.gate_proj.bias" not in names:
        return [array]
    roles = last.removesuffix("_proj_bias").split("_")
    shape = *array.shape[:-1], array.shape[-1] // len(roles)
    return [Array(f"{experts}.{role}_proj.bias", shape) for role in roles]


def _whole_or_third(name: str) -> Iterator[Place]:
    yield Place(name := renamed(name))
    if match := _THIRD.fullmatch(name):
        yield Place(f"{match[1]}qkv{match[3]}", "qkv".index(match[2]), 3)
