"""The tools of a request, offered to the model as plain functions, and the way back from a call."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PlainValidator

from colibri_py.errors import InputError
from colibri_py.server.body import Json
from colibri_py.text.json_text import described, parse_usable_object
from colibri_py.text.schema import Each, Schema, needed

# Only these are named in the log, since any other type is a client's own text.
_BUILT_IN = (
    *("web_search", "file_search", "tool_search", "image_generation", "code_interpreter"),
    *("computer", "mcp", "local_shell", "shell", "apply_patch"),
)
_INPUT = "input"  # the one argument of the function that stands for a custom tool
_INPUT_SCHEMA = {
    "type": "object",
    "properties": {_INPUT: {"type": "string", "description": "The tool's whole input, as text."}},
    "required": [_INPUT],
}


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False

    @property
    def function_name(self) -> str:
        """Models know no namespaces. Some clients end theirs with the separator already."""
        return f"{self.namespace.removesuffix('__')}__{self.name}" if self.namespace else self.name


def custom_arguments(text: str) -> Json:
    return {_INPUT: text}


def custom_input(arguments: str) -> str:
    """A model may misname the one argument. Anything else is passed on as it was written."""
    match list((parse_usable_object(arguments) or {}).values()):
        case [str(text)]:
            return text
    return arguments


class _Function(Schema):
    type: Literal["function", "custom"] = "function"
    name: str
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = False

    def function(self) -> Json:
        strict = {"strict": True} if self.strict else {}
        return {"description": self.description, "parameters": self.parameters, **strict}


class _Grammar(Schema):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class _Custom(Schema):
    name: str
    description: str = ""
    format: _Grammar | None = None

    @property
    def grammar(self) -> str:
        if self.format is None or self.format.type == "text":
            return ""
        return f"The input must match this {self.format.syntax} grammar:\n{self.format.definition}"

    def function(self) -> Json:
        description = _paragraphs(self.description, self.grammar)
        return {"description": description, "parameters": _INPUT_SCHEMA}


def _callable(tool: object) -> _Function | _Custom:
    match tool:
        case {"type": "custom"}:
            return _Custom.nested(tool)
    return _Function.nested(tool)


class _Namespace(Schema):
    name: Annotated[str, Field(max_length=256)]  # It is repeated for each of its tools.
    description: str = ""
    tools: Each[Annotated[_Function | _Custom, PlainValidator(_callable)]]


class _BuiltIn(NamedTuple):
    """A tool that OpenAI runs, or that only its own models know how to call."""

    kind: str


AnyTool = _Function | _Custom | _Namespace | _BuiltIn


def _tool(tool: object) -> AnyTool:
    match tool:
        case {"type": "namespace"}:
            return _Namespace.nested(tool)
        case {"type": "function" | "custom"}:
            return _callable(tool)
        case {"type": str(kind)}:
            return _BuiltIn(next(filter(kind.startswith, _BUILT_IN), "another type"))
    raise needed("an object with a type")


Tool = Annotated[Any, PlainValidator(_tool)]  # an `AnyTool`, once it is checked


class Toolbox:
    """Holds a request's tools by the names that the model calls them.

    Attributes:
        callees: What each of those names stands for.
        left_out: The types of the tools that cannot be offered.
        has_grammar: Some custom tool describes its input by a grammar.
    """

    def __init__(self, tools: Iterable[AnyTool]) -> None:
        self.callees: dict[str, Callee] = {}
        self.left_out: set[str] = set()
        self.has_grammar = False
        self._functions: dict[str, Json] = {}
        for tool in tools:
            if isinstance(tool, _BuiltIn):
                self.left_out.add(tool.kind)
            elif isinstance(tool, _Namespace):
                # What it says of all its tools may run to pages, so only the first carries that.
                for place, member in enumerate(tool.tools):
                    self._add(member, tool.name, "" if place else tool.description)
            else:
                self._add(tool)

    def offer(self, choice: object) -> tuple[list[Json], str | Json]:
        """`tools` and `tool_choice`, as chat completions have them."""
        names = list(self._functions)
        match choice:
            case {"type": "allowed_tools", "tools": list(entries), "mode": mode}:
                allowed = {name for entry in entries for name in self._named_by(entry)}
                names, choice = [name for name in names if name in allowed], mode
            case {"type": "function" | "custom"}:
                named = {"type": "function", "function": {"name": self._named_by(choice)[0]}}
                return list(self._functions.values()), named
        if not isinstance(choice, str) or choice not in ("auto", "none", "required"):
            raise InputError(
                "tool_choice must be auto, none or required, name a function or custom tool, "
                "or be allowed_tools with a mode and tools: built-in tools are not supported"
            )
        if choice == "required" and not names:
            raise InputError("tool_choice is required, but there is no function or custom tool")
        return [self._functions[name] for name in names], choice

    def _add(self, tool: _Function | _Custom, namespace: str = "", preface: str = "") -> None:
        callee = Callee(tool.name, namespace, isinstance(tool, _Custom))
        name = callee.function_name
        if self.callees.setdefault(name, callee) != callee:
            raise InputError(f"two tools would both be called {described(name)}: rename one")
        function = {"name": name, **tool.function()}
        if description := _paragraphs(preface, function.pop("description")):
            function["description"] = description
        self._functions[name] = {"type": "function", "function": function}
        self.has_grammar |= isinstance(tool, _Custom) and bool(tool.grammar)

    def _named_by(self, reference: object) -> list[str]:
        """The functions that an entry of `tool_choice` means: none, for a built-in tool."""
        match reference:
            case {"type": "namespace", "name": str(name)}:
                return [key for key, callee in self.callees.items() if callee.namespace == name]
            case {"type": "function" | "custom", "name": str(name), "namespace": str(namespace)}:
                name = Callee(name, namespace).function_name
            case {"type": "function" | "custom", "name": str(name)}:
                name = name.replace(".", "__", 1) if name not in self.callees else name
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                return []
            case _:
                raise InputError("tool_choice must give the type and the name of a tool")
        if name not in self.callees:
            raise InputError(f"tool_choice names {described(name)}, which is not among the tools")
        return [name]


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
