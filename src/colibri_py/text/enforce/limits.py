"""The sizes beyond which a schema or a grammar is refused before llguidance sees it.

llguidance follows references by recursion, so a long chain of them would overflow the stack and
end the process. Each check returns the reason for a refusal, or nothing.
"""

MOST_CHARACTERS = 200_000  # of one schema, pattern or grammar
_MOST_OBJECTS = 5000
_MOST_PROPERTIES = 1000  # of one object, whose cost grows with their square
_MOST_LEVELS = 1500
_MOST_OPTIONALS = 1500  # A row of them costs their square, too.


def schema_excess(schema: object) -> str:
    objects = 0
    depths: dict[str, int] = {}  # of each reference, where it is deepest
    pending = [(schema, 1)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict):
            objects += 1
            if len(value) > _MOST_PROPERTIES:
                return f"an object in it has more than {_MOST_PROPERTIES:,} properties"
            if isinstance(reference := value.get("$ref"), str):
                depths[reference] = max(depth, depths.get(reference, 0))
            if isinstance(pattern := value.get("pattern"), str) and (
                why := pattern_excess(pattern)
            ):
                return why
            value = [*value.values()]
        if isinstance(value, list):
            pending += [(member, depth + 1) for member in value]
    if objects > _MOST_OBJECTS:
        return f"it has more than {_MOST_OBJECTS:,} parts"
    if sum(depths.values()) > _MOST_LEVELS:  # No chain follows a reference twice.
        return f"its uses of $ref could nest more than {_MOST_LEVELS:,} levels deep"
    return ""


def grammar_excess(source: str) -> str:
    if len(source) > MOST_CHARACTERS:
        return f"it has more than {MOST_CHARACTERS:,} characters"
    if sum(map(source.replace("::=", ":").count, ":([{")) > _MOST_LEVELS:
        return f"it has more than {_MOST_LEVELS:,} rules and brackets"
    return pattern_excess(source)


def pattern_excess(pattern: str) -> str:
    if sum(map(pattern.count, "?*{")) > _MOST_OPTIONALS:
        return f"its pattern repeats or may skip more than {_MOST_OPTIONALS:,} parts"
    return ""
