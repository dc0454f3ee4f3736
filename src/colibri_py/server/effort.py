"""How hard a request wants the model to think, in the spellings of the usual APIs and servers."""

from colibri_py.errors import InputError
from colibri_py.server.body import Json, optional
from colibri_py.text.chat.request import Think

_THINK_OF_EFFORT: dict[str, Think] = {
    "none": "off",
    "off": "off",
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "max",
    "max": "max",
}
_MOST_TOKENS: dict[Think, int] = {"off": 0, "low": 4096, "high": 16_384}  # of a budget

_SWITCHES = ("enable_thinking", "thinking", "think", "reasoning")
_EFFORTS = ("reasoning_effort", "thinking_effort", "thinking", "think", "reasoning")
_BUDGETS = (
    "thinking_budget",
    "thinking_budget_tokens",
    "thinking_token_budget",
    "reasoning_budget",
    "reasoning_budget_tokens",
)


def read_think(body: Json, *, effort: str | None = None) -> Think | None:
    """A switch that is off wins, then an effort, then a budget. None if the request has none.

    `effort` counts only if something else turns thinking on.
    """
    optional(body, "enable_thinking", bool)
    optional(body, "reasoning_effort", str)
    places = (body, optional(body, "chat_template_kwargs", dict) or {})
    thinking, reasoning = _section(body, "thinking"), _section(body, "reasoning")

    switches = [place.get(key) for place in places for key in _SWITCHES]
    switches += [reasoning.get("enabled"), thinking.get("type") != "disabled" if thinking else None]
    if any(switch is False for switch in switches):
        return "off"

    efforts = [place.get(key) for place in places for key in _EFFORTS]
    efforts += [reasoning.get("effort"), thinking.get("effort")]
    budgets = [thinking.get("budget_tokens"), reasoning.get("max_tokens")]
    budgets += [place.get(key) for place in places for key in _BUDGETS]
    is_on = any(switch is True for switch in switches)
    for wanted in (effort if is_on else None, *efforts):
        if isinstance(wanted, str) and wanted not in ("", "auto", "default"):
            return _think_of_effort(wanted)
    for budget in budgets:
        if type(budget) is int and budget >= 0:
            return next((level for level, most in _MOST_TOKENS.items() if budget <= most), "max")
    return "max" if is_on else None


def read_template_variables(body: Json) -> Json:
    """`chat_template_kwargs`, and the one among them that GLM's own API takes in `thinking`."""
    clear = _section(body, "thinking").get("clear_thinking")
    variables = {} if clear is None else {"clear_thinking": clear}
    return variables | (optional(body, "chat_template_kwargs", dict) or {})


def _section(body: Json, name: str) -> Json:
    section = body.get(name)
    return section if isinstance(section, dict) else {}


def _think_of_effort(effort: str) -> Think:
    if effort.lower() not in _THINK_OF_EFFORT:
        raise InputError(f"the effort must be one of {', '.join(_THINK_OF_EFFORT)}, got {effort!r}")
    return _THINK_OF_EFFORT[effort.lower()]
