"""What a sequence has taken in, from which its state can be made again."""

from collections.abc import Iterator


class History(list[int]):
    def chunks(self, size: int) -> Iterator[list[int]]:
        return (self[first : first + size] for first in range(0, len(self), size))
