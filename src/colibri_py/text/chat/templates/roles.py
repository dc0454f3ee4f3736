"""Makes `messages[i:] | selectattr('role', ...) | list` quick.

Templates ask that of every turn, to learn whether a question follows it. Testing all the later
messages each time would take time with the square of a conversation's length.
"""

from bisect import bisect_left
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from colibri_py.text.chat.templates.sandbox import charge

ROLE_INDEX = "role index"  # of a variable and a filter. No template can spell it.


class RoleIndex:
    """For one rendering: the places of the messages that pass each test, and those messages."""

    def __init__(self, messages: Any) -> None:
        self.messages = messages
        self.passing: dict[tuple[Any, ...], tuple[list[int], list[Any]]] = {}


def with_indexed_roles(tree: nodes.Template) -> nodes.Template:
    _Rewriter(_only_tested(tree)).visit(tree)
    return tree


@pass_context
def select_by_role(
    context: Context, subject: Any, start: Any, stop: Any, only_tested: bool, *test: Any
) -> Any:
    def select(items: Any) -> list[Any]:
        name, *arguments = test
        return list(context.environment.call_filter(name, items, arguments, context=context))

    index: RoleIndex = context[ROLE_INDEX]
    if subject is not index.messages:
        return charge(select(subject[start:stop]))
    if test not in index.passing:
        chosen = select(subject)
        identities = set(map(id, chosen))
        places = [place for place, message in enumerate(subject) if id(message) in identities]
        index.passing[test] = charge(places), charge(chosen)
    places, chosen = index.passing[test]
    span = range(len(subject))[start:stop]
    first, end = bisect_left(places, span.start), bisect_left(places, span.stop)
    return charge(chosen[first : min(end, first + 1) if only_tested else end])


def _only_tested(tree: nodes.Template) -> set[int]:
    """The ids of the expressions of which only the truth matters, so that one item will do."""
    pending = [node.test for node in tree.find_all(nodes.If)]
    pending += [node.test for node in tree.find_all(nodes.CondExpr)]
    pending += [node.node for node in tree.find_all(nodes.Not)]
    tested = set()
    while pending:
        tested.add(id(condition := pending.pop()))
        if isinstance(condition, nodes.And | nodes.Or):
            pending += [condition.left, condition.right]
    names = tree.find_all(nodes.Name)
    read = {name.name for name in names if name.ctx == "load" and id(name) not in tested}
    return tested | {
        id(assignment.node)
        for assignment in tree.find_all(nodes.Assign)
        if isinstance(assignment.target, nodes.Name) and assignment.target.name not in read
    }


class _Rewriter(NodeTransformer):
    def __init__(self, only_tested: set[int]) -> None:
        self._only_tested = only_tested

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        match node:
            case nodes.Filter(
                name="list",
                node=nodes.Filter(
                    name="selectattr" | "rejectattr" as name,
                    node=nodes.Getitem(node=subject, arg=nodes.Slice(step=None) as span),
                    args=[nodes.Const(value="role"), *_] as test,
                    kwargs=[],
                    dyn_args=None,
                    dyn_kwargs=None,
                ),
            ) if all(isinstance(argument, nodes.Const) for argument in test):
                ends = [end or nodes.Const(None) for end in (span.start, span.stop)]
                arguments = [
                    *ends,
                    nodes.Const(id(node) in self._only_tested),
                    nodes.Const(name),
                    *test,
                ]
                return nodes.Filter(
                    subject, ROLE_INDEX, arguments, [], None, None, lineno=node.lineno
                )
        return node
