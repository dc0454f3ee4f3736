"""Rows of a report, lined up."""

import io
from collections.abc import Iterable, Sequence

_WIDER_THAN_ANY_ROW = 100_000


def columns(rows: Iterable[Sequence[str]], alignment: str) -> list[str]:
    """Plain lines, in which no cell is wrapped or cut, so that they can be piped and pasted.

    `alignment` has a < or a > for each column, as in a format string. A row may end early.
    """
    from rich.console import Console  # here, so that `--help` does not wait for it
    from rich.table import Column, Table

    sides = (Column(justify="left" if side == "<" else "right") for side in alignment)
    table = Table.grid(*sides, padding=(0, 2))
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    Console(
        file=text, width=_WIDER_THAN_ANY_ROW, force_terminal=False, markup=False, emoji=False
    ).print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]
