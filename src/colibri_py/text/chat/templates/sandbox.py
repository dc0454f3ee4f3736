"""Bounds a template's time and memory. Jinja's own sandbox only keeps it from Python's insides.

Every loop, call and new value is charged to an allowance. The few operations that can make far
more than they are given are checked before they run, or are not offered. The allowance grows with
the request, so that no conversation is too long for a template that is linear in it.
"""

import functools
import math
import re
import string
import sys
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

_MOST_CPU_S = 5.0
_MOST_CHARACTERS = 16_000_000  # of one value
_MOST_BYTES = 1_000_000_000  # of all values together, freed or not
_CPU_S_PER_CHARACTER = 1e-5  # of the request; ordinary templates take a tenth of that or less
_GROWTH = 16  # how many times the request's size one value may have besides
_BYTES_PER_CHARACTER = 256
_MOST_INTEGER_BITS = 4096
_MOST_WIDTH = 1000  # of an indent, a field, or a set of characters to strip
_ITEM_CHARACTERS = 8  # what a place in a list counts for

_WITHHELD_FILTERS = ("batch", "center", "pprint", "slice", "striptags", "urlize", "wordwrap")
_WITHHELD_METHODS = (
    *("center", "ljust", "rjust", "zfill", "expandtabs"),
    *("encode", "format_map", "fromkeys", "striptags", "to_bytes", "translate"),
)
_PERCENT_FIELD = re.compile(r"%(?:\([^()]*\))?([-+ #\d.*(]*)%?")
_MAKERS = (nodes.Concat, nodes.List, nodes.Tuple, nodes.Dict)


class _Allowance:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        # Kept, since a template may hand all the messages to a macro once for each of them.
        self.given_sizes = {id(value): _size(value, {}, math.inf) for value in variables.values()}
        given = sum(self.given_sizes.values())
        self.most_cpu_s = _MOST_CPU_S + _CPU_S_PER_CHARACTER * given
        self.most_characters = _MOST_CHARACTERS + _GROWTH * given
        self.most_bytes = _MOST_BYTES + _BYTES_PER_CHARACTER * given
        self.deadline = time.thread_time() + self.most_cpu_s
        self.bytes_left = self.most_bytes


_allowance: ContextVar[_Allowance] = ContextVar("allowance")


@contextmanager
def allowance(variables: Mapping[str, Any] | None = None) -> Iterator[None]:
    """A template of a `BoundedEnvironment` runs only inside this."""
    token = _allowance.set(_Allowance(variables or {}))
    try:
        yield
    finally:
        _allowance.reset(token)


def charge(value: Any) -> Any:
    """Count a value's own memory, and the time so far."""
    left = _allowance.get()
    left.bytes_left -= sys.getsizeof(value)
    if left.bytes_left < 0:
        raise SecurityError(f"it makes more than {left.most_bytes:,} bytes of values")
    if time.thread_time() > left.deadline:
        raise SecurityError(f"it runs for more than {left.most_cpu_s:.3g} seconds")
    return value


def check_size(characters: int) -> None:
    if characters > (most := _allowance.get().most_characters):
        raise SecurityError(f"it makes a value of more than {most:,} characters")


def check_width(width: object) -> None:
    amount = len(width) if isinstance(width, str) else width
    if isinstance(amount, int) and abs(amount) > _MOST_WIDTH:
        raise SecurityError(f"it asks for a width of more than {_MOST_WIDTH:,}")


def _check_fields(layouts: Iterable[str], values: object) -> None:
    """`layouts` has each field's width and precision, as a pattern of `%` or `format` spells it."""
    each, total = _printed_size(values) + _MOST_WIDTH, 0
    for layout in layouts:
        if any(sign in layout for sign in "*({"):
            raise SecurityError("it computes the width of a field")
        for digits in re.findall(r"\d+", layout):
            check_width(int(digits))
        total += each
        check_size(total)


def _percent_layouts(pattern: str) -> Iterator[str]:
    return (field[1] for field in _PERCENT_FIELD.finditer(pattern))


def _brace_layouts(pattern: str) -> Iterator[str]:
    return (layout or "" for _, _, layout, _ in string.Formatter().parse(pattern))


def _printed_size(value: object) -> int:
    """A list that holds another twice is small in memory, but twice as long in print."""
    left = _allowance.get()
    size = _size(value, left.given_sizes, left.most_characters)
    check_size(size)
    return size


def _size(value: object, known: Mapping[int, int], most: float) -> int:
    size, pending = 0, [value]
    while pending and size <= most:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif id(item) in known:
            size += known[id(item)]
        elif isinstance(item, int):
            size += item.bit_length() // 3
        elif isinstance(item, dict):
            pending.append(item.items())
        elif isinstance(item, list | tuple | ItemsView | ValuesView):
            size += _ITEM_CHARACTERS * len(item)
            pending.extend(item)
    return size


def _charge_whole(value: Any) -> Any:
    _printed_size(value)
    return charge(value)


def _check_operator(operator: str, left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else (left * right).bit_length()
        if bits > _MOST_INTEGER_BITS:
            raise SecurityError(f"it makes an integer of more than {_MOST_INTEGER_BITS} bits")
    elif operator == "*":
        count, repeated = (left, right) if isinstance(left, int) else (right, left)
        if isinstance(count, int):
            check_size(count * _printed_size(repeated))
    elif operator == "%" and isinstance(left, str):
        _check_fields(_percent_layouts(left), right)


def _check_growth(name: str, subject: Any, args: Sequence[Any], named: Mapping[str, Any]) -> None:
    """For a filter, or a string's method, of that name."""
    given = [*args, *named.values()]
    if name == "replace":
        text, old = str(subject), str(args[0] if args else named.get("old", ""))
        check_size(text.count(old) * max((len(str(value)) for value in given), default=0))
    elif name == "join":
        check_size(_printed_size(subject) + len(subject) * _printed_size(given))
    elif name == "format":
        _check_fields(_percent_layouts(str(subject)), given)
    elif name == "sum" and any(isinstance(value, list | tuple) for value in given):
        check_width(len(subject))  # each step copies all before it
    elif name in ("indent", "round", "trim", "strip", "lstrip", "rstrip"):
        for value in given:
            check_width(value)
        if name == "indent":
            widths = [len(value) if isinstance(value, str) else value for value in given]
            width = max((width for width in widths if isinstance(width, int)), default=0)
            check_size(len(str(subject).splitlines()) * (width + 4))  # 4 is the default


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    place = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja's own argument comes first

    @functools.wraps(function)
    def bounded(*args: Any, **named: Any) -> Any:
        subject, rest = charge(args[place]), args[place + 1 :]
        if name in ("join", "sum"):
            subject = list(subject)
        _check_growth(name, subject, rest, named)
        result = function(*args[:place], subject, *rest, **named)
        return map(charge, result) if isinstance(result, Iterator) else _charge_whole(result)

    return bounded


class _OpaqueNamespace(Namespace):
    """Its content changes after it has been charged, so it must not be printed."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Charges(NodeTransformer):
    """Adds charges where compiled code would not call the environment."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("charge", child) for child in node.nodes]
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_through("charge", nodes.Const(None))))
            node.test = _through("charge", node.test) if node.test else None
        if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _through("charge", node)
        if isinstance(node, _MAKERS) and getattr(node, "ctx", "load") == "load":
            return _through("charge_whole", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, **options: Any) -> None:
        super().__init__(optimized=False, **options)
        self.filters = {
            name: _bounded_filter(name, function)
            for name, function in self.filters.items()
            if name not in _WITHHELD_FILTERS
        }
        # Asking for the context keeps Jinja from folding these into constants.
        self.filters["charge"] = pass_context(lambda context, value: charge(value))
        self.filters["charge_whole"] = pass_context(lambda context, value: _charge_whole(value))
        self.globals["namespace"] = _OpaqueNamespace
        del self.globals["lipsum"]

    def with_charges(self, tree: nodes.Template) -> nodes.Template:
        """Changes `tree`, which must come through here before it is compiled."""
        _Charges().visit(tree).set_environment(self)
        return tree

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        withheld = attr in _WITHHELD_METHODS and callable(value)
        return not withheld and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        formatter = super().wrap_str_format(value)
        if formatter is None or value.__name__ in _WITHHELD_METHODS:
            return None

        def bounded(*args: Any, **named: Any) -> str:
            _check_fields(_brace_layouts(value.__self__), (args, named))
            return formatter(*args, **named)

        return bounded

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "+":
            _check_operator(operator, left, right)
        return _charge_whole(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **named: Any) -> Any:
        # Jinja passes a loop's or a block's own variables under these names.
        given = {key: named[key] for key in named.keys() - {"_loop_vars", "_block_vars"}}
        _charge_whole((args, given))
        if isinstance(text := getattr(function, "__self__", None), str):
            if function.__name__ == "join" and args:
                args = (list(args[0]), *args[1:])
                _check_growth("join", args[0], [text], {})
            else:
                _check_growth(function.__name__, text, args, given)
        return _charge_whole(super().call(context, function, *args, **named))
