"""Three kinds of work, which give a drafter that copies much, some and little to copy."""

from typing import NamedTuple

_FILE = '''\
"""Keep track of what a small shop has in stock."""

from dataclasses import dataclass


@dataclass
class Item:
    name: str
    price: float
    count: int = 0


class Stock:
    def __init__(self):
        self.items = {}

    def receive(self, name, price, count):
        if count <= 0:
            raise ValueError("a delivery must have at least one piece")
        item = self.items.setdefault(name, Item(name, price))
        item.count += count

    def sell(self, name, count):
        item = self.items[name]
        if count > item.count:
            raise ValueError(f"only {item.count} of {name} are left")
        item.count -= count
        return count * item.price

    def value(self):
        return sum(item.price * item.count for item in self.items.values())

    def running_low(self, limit=5):
        return sorted(item.name for item in self.items.values() if item.count < limit)

    def report(self):
        lines = [f"{item.name}: {item.count} at {item.price:.2f}" for item in self.items.values()]
        lines.append(f"Total value: {self.value():.2f}")
        return lines
'''

_DOCUMENT = """\
Rules of the community workshop

The workshop is open from nine in the morning until eight in the evening on weekdays, and until \
four in the afternoon on Saturdays. It is closed on Sundays and public holidays.

New members must attend a safety course before they use any power tool. The course takes three \
hours and is held on the first Saturday of each month. The lathe and the table saw each need a \
further lesson with a supervisor, who signs the member's card afterwards.

Hand tools may be borrowed for up to seven days against a deposit of twenty euros. Power tools \
never leave the building. A tool that is returned late costs two euros for each day, and a tool \
that is lost must be replaced with one of the same quality.

If a machine breaks, switch it off at the wall, hang a red tag on it, and describe the fault in \
the repair book beside the door. Members must not attempt repairs themselves.

Unfinished projects may be stored on the shelves in the back room for thirty days, if they carry \
a label with the owner's name and the date. After that they are moved to the cellar, and after \
another sixty days they are given away."""


class Work(NamedTuple):
    title: str
    question: str
    targets: tuple[float, float]  # times the undrafted speed: resident, and streamed
    most_tokens: int = 200


FREE = 0.98  # the least for any work
EDIT = Work(
    "An edited file",
    f"```python\n{_FILE}```\n\nRename the method `sell` to `dispatch`. Reply with the whole file.",
    (2, 1.5),
    most_tokens=400,
)
WORKS = (
    EDIT,
    Work(
        "A quoted document",
        f"{_DOCUMENT}\n\nAccording to these rules, what must I do before I use the table saw, how "
        "do I borrow a tool, and what happens to a project that I leave behind? For each answer, "
        "quote the sentences that say so.",
        (1.15, FREE),
    ),
    Work(
        "Free chat", "Tell me a story about a lighthouse keeper who wants to travel.", (FREE, FREE)
    ),
)
