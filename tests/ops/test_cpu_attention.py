"""The CPU's attention kernels, and its ways of sharing them out, all give the same bits."""

import pytest

from colibri_py import ops
from tests.ops.bounds import assert_same_bits, normal

pytestmark = pytest.mark.parametrize("instruction_set", ops.instruction_sets())


def attend(q, cache, position, latent_dim, **options):
    backend = ops.cpu_backend(exact=True, **options)
    out = ops.attention(q, cache, position, scale=0.2, latent_dim=latent_dim, backend=backend)
    return out, {name for name in backend.counters() if name.endswith("_attention")}


@pytest.mark.parametrize("rows", [2, 3, 8, 9, 16, 17, 33, 49])
def test_tiles_give_the_bits_of_single_queries(rng, instruction_set, rows):
    """The first row ends a block, so the tile's next block is one that it does not see."""
    q, cache = normal(rng, rows, 1, 24), normal(rng, 1, 320, 24 + 40)
    together, used = attend(q, cache, 255, None, threads=1, instruction_set=instruction_set)
    assert used == {"tiled_attention" if rows > 8 else "direct_attention"}
    for row in range(rows):
        alone, used = attend(q[row : row + 1], cache, 255 + row, None, threads=1)
        assert used == {"direct_attention"}
        assert_same_bits(together[row], alone[0])


@pytest.mark.parametrize(
    ("rows", "heads", "position", "latent_dim"),
    [
        (1, 2, 1000, 16),
        (1, 7, 128, 16),
        (30, 2, 240, 16),  # the last block is the later tiles' alone
        (1, 25, 2100, 2048),  # so wide that the blocks come in two waves
    ],
)
def test_a_split_context_gives_the_bits_of_a_whole_one(
    rng, instruction_set, rows, heads, position, latent_dim
):
    q, cache = normal(rng, rows, heads, latent_dim), normal(rng, 1, position + rows, latent_dim)
    whole, used = attend(q, cache, position, latent_dim, threads=1)
    assert "split_attention" not in used
    split, used = attend(q, cache, position, latent_dim, threads=3, instruction_set=instruction_set)
    assert "split_attention" in used
    assert_same_bits(split, whole)
