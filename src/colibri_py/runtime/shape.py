"""All that a recording depends on of a batch. Positions and addresses come at each run."""

from typing import NamedTuple

from colibri_py.runtime.phase import Phase


class Shape(NamedTuple):
    phase: Phase
    lengths: tuple[int, ...]  # of the spans, whose rows follow each other
    outputs: int  # logits are wanted for up to this many rows at the end of each span
    longest: int  # no row sees more positions than this
    steady: bool = False  # a row gets the same bits in any batch, in fast arithmetic too
    draws: bool = False  # it ends by drawing tokens from the logits

    @property
    def rows(self) -> int:
        return sum(self.lengths)

    @property
    def output_counts(self) -> list[int]:
        return [min(self.outputs, length) for length in self.lengths]


class Stretch(NamedTuple):
    """Neighbouring spans of one length, which an operation takes on a fixed grid."""

    first_span: int
    spans: int
    length: int  # of each one's part
    skipped: int  # the rows of each that lie before the tile
    first_row: int  # in the tile

    @property
    def rows(self) -> int:
        return self.spans * self.length


def stretches(lengths: tuple[int, ...], tile: range) -> list[Stretch]:
    """What lies of spans of these lengths in a tile of the batch's rows."""
    found: list[Stretch] = []
    end = 0
    for span, length in enumerate(lengths):
        begin, end = end, end + length
        first, last = max(begin, tile.start), min(end, tile.stop)
        if first >= last:
            continue
        if found and (found[-1].length, found[-1].skipped) == (last - first, first - begin):
            found[-1] = found[-1]._replace(spans=found[-1].spans + 1)
        else:
            found.append(Stretch(span, 1, last - first, first - begin, first - tile.start))
    return found
