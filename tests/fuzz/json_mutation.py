"""Changes one value of a JSON document, and leaves it valid JSON."""

import copy
import json

ODD_VALUES = [
    *(None, True, False, [], {}, [[]], [None], [{}], {"": None}),
    *(0, 1, -1, 3, 7, 33, 2**28, 2**31, 2**63, 2**64, -(2**63), 10**99, 10**400),
    *(0.5, -0.0, 1e-320, 1e39, 1e308, float("inf"), float("nan")),
    *("", "a", "\0", "\ud800", "\x1b[2J", "../a", "9" * 5000),
]


def mutate_json(data, generator):
    """None if `data` is not JSON with something inside."""
    try:
        document = json.loads(data)
        places = list(_places(document))
    except (ValueError, RecursionError):
        return None
    if not places:
        return None
    parent, key = generator.choice(places)
    other_parent, other_key = generator.choice(places)
    match generator.choice(["remove", "borrow", "replace", "replace"]):
        case "remove":
            del parent[key]
        case "borrow":
            parent[key] = copy.deepcopy(other_parent[other_key])
        case "replace":
            parent[key] = generator.choice(ODD_VALUES)
    return json.dumps(document).encode()


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
