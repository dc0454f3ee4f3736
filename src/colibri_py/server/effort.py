"""How hard a request wants the model to think, in the spellings of the usual APIs and servers."""

from typing import Any

from pydantic import ConfigDict

from colibri_py.errors import InputError
from colibri_py.server.body import Json
from colibri_py.text.chat.request import Think
from colibri_py.text.json_text import described
from colibri_py.text.schema import Schema

_THINK_OF_EFFORT: dict[str, Think] = {
    "none": "off",
    "off": "off",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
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


class Effort(Schema):
    """A part of each API's chat request. A spelling whose value means nothing here is ignored."""

    model_config = ConfigDict(extra="allow")  # for the rarer spellings above

    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking: Any = None  # a switch, an effort or an object, and so is `reasoning`
    reasoning: Any = None
    chat_template_kwargs: Json = {}

    def think_level(self, effort: str | None = None) -> Think | None:
        """A switch that is off wins, then an effort, then a budget. None if the request has none.

        `effort` counts only if something else turns thinking on.
        """
        places = (dict(self), self.chat_template_kwargs)
        thinking, reasoning = _section(self.thinking), _section(self.reasoning)

        switches = [place.get(key) for place in places for key in _SWITCHES]
        switches += [reasoning.get("enabled")]
        switches += [thinking.get("type") != "disabled"] if thinking else []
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
                return _think_of_budget(budget)
        return "max" if is_on else None

    def template_variables(self) -> Json:
        """`chat_template_kwargs`, and the one among them that GLM's own API takes in `thinking`."""
        clear = _section(self.thinking).get("clear_thinking")
        return ({} if clear is None else {"clear_thinking": clear}) | self.chat_template_kwargs


def _section(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _think_of_budget(tokens: int) -> Think:
    return next((level for level, most in _MOST_TOKENS.items() if tokens <= most), "max")


def _think_of_effort(effort: str) -> Think:
    if effort.lower() not in _THINK_OF_EFFORT:
        efforts = ", ".join(_THINK_OF_EFFORT)
        raise InputError(f"the effort must be one of {efforts}, got {described(effort)}")
    return _THINK_OF_EFFORT[effort.lower()]
