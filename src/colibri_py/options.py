"""Each option, declared once: how a model is loaded, and how a request's tokens are chosen.

An option's check, its flag and its field in an HTTP request all follow from the declaration.
This imports nothing heavy, since `--help` needs it.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, get_args

from colibri_py.errors import InputError
from colibri_py.files import Folder, expand_folder

BACKENDS = ("auto", "cpu", "metal", "cuda", "vulkan")
# What upstream's variables select: K3_METAL=1, K3_VK=1 and K3_VK=0
PREFER_METAL, PREFER_VULKAN, WITHOUT_VULKAN = "prefer-metal", "prefer-vulkan", "without-vulkan"
PREFERRED = {PREFER_METAL: "metal", PREFER_VULKAN: "vulkan"}
AUTOMATIC = ("auto", WITHOUT_VULKAN)
BITS = (4, 8, 16, 32)
MOST_THREADS = 1024  # as the CPU backend has it
MOST_GIGABYTES = 1e9  # so that a count of bytes fits 64 bits
DEFAULT_STATE_SIZE = 20  # GB
PARALLEL = 32  # requests that decode together, by default
MOST_LOGPROBS = 20
MOST_BIAS = 100
RAW_MAX_TOKENS = 128  # plain text may never reach a stop id, so unlike a chat it has a limit

_log = logging.getLogger(__name__)

T = TypeVar("T")
Biases = Mapping[int, float]  # by token id
SamplingOptions = dict[str, Any]  # some fields of `Sampling`, by name


class Rule(NamedTuple):
    wanted: str  # ends the sentence "it must be ..."
    holds: Callable[[Any], bool]


NOT_EMPTY = Rule("non-empty text", lambda text: isinstance(text, str) and text != "")


def _names_gpu(gpu: object) -> bool:
    return NOT_EMPTY.holds(gpu) or (type(gpu) is int and gpu >= 0)


def _are_biases(biases: object) -> bool:
    return isinstance(biases, Mapping) and all(
        isinstance(token, Integral) and isinstance(bias, Real) and -MOST_BIAS <= bias <= MOST_BIAS  # type: ignore[operator]
        for token, bias in biases.items()
    )


@dataclass(frozen=True, kw_only=True)
class Option:
    """All that is known of an option. The first three come from its field.

    Attributes:
        ge: The least that a number may be. `le` is the most.
        rule: What a value must be, where its type and limits cannot say so.
        flags: Its spellings on the command line, by default `--its-name`.
        variable: The environment variable that gives the flag its default.
        from_model: A model's generation_config.json may give it another default.
        python_only: It has no flag, and an HTTP request's field of its name does not set it.
        secret: Its value is never shown.
    """

    name: str
    annotation: Any
    default: Any
    help: str
    ge: float = 0
    le: float = math.inf
    choices: Sequence[object] = ()
    rule: Rule | None = None
    flags: str = ""
    metavar: str | None = None
    variable: str | None = None
    from_model: bool = False
    python_only: bool = False
    secret: bool = False

    @cached_property
    def kind(self) -> object:
        """The type of one value."""
        if self.annotation == int | str | None:  # a flag gives either as text
            return str
        return next(
            kind
            for kind in (bool, int, float, str, Folder, Biases)
            if self.annotation in (kind, kind | None, _many(kind), kind | _many(kind) | None)
        )

    @cached_property
    def is_repeated(self) -> bool:
        return _many(self.kind) in (self.annotation, *get_args(self.annotation))

    def check(self, value: object) -> None:
        alternatives = get_args(self.annotation)
        if value is None and type(None) in alternatives:
            return
        if self.is_repeated and isinstance(value, Sequence) and not isinstance(value, str):
            for item in value:
                self._check_one(item)
        elif self.annotation == _many(self.kind):
            raise self._refusal("a list", value)
        else:
            self._check_one(value)

    def _check_one(self, value: object) -> None:
        if self.kind is Folder:
            expand_folder(value)  # type: ignore[arg-type]
        elif not self._rule.holds(value):
            raise self._refusal(self._rule.wanted, value)

    @cached_property
    def _rule(self) -> Rule:
        if self.rule:
            return self.rule
        if self.choices:
            return Rule(
                f"one of {', '.join(map(str, self.choices))}",
                lambda value: isinstance(value, str | Integral) and value in self.choices,
            )
        if self.kind is bool:
            return Rule("True or False", lambda value: isinstance(value, bool))
        if self.kind is str:
            return Rule("text", lambda value: isinstance(value, str))
        span = f"from {self.ge:g} to {self.le:,.0f}"
        if self.le == math.inf:
            span = f"of at least {self.ge:g}"
        noun = "an integer" if self.kind is int else "a finite number"
        return Rule(f"{noun} {span}", self._is_in_range)

    def _is_in_range(self, value: Any) -> bool:
        """NumPy's numbers pass too."""
        is_number = isinstance(value, Integral if self.kind is int else Real)
        if not is_number or type(value) is bool:
            return False
        try:
            number = int(value) if self.kind is int else float(value)
        except OverflowError:  # an integer beyond all floats
            return False
        return self.ge <= number <= self.le and number != math.inf

    def _refusal(self, wanted: str, value: object) -> InputError:
        got = "" if self.secret else f", got {value!r}"
        return InputError(f"{self.name} must be {wanted}{got}")


def option(default: T, **declared: Any) -> T:
    """A dataclass's field that is an option. The keywords are the attributes of `Option`."""
    return field(default=default, repr=not declared.get("secret"), metadata=declared)


@cache
def options_of(owner: type) -> dict[str, Option]:
    return {
        one.name: Option(name=one.name, annotation=one.type, default=one.default, **one.metadata)
        for one in fields(owner)
        if one.metadata
    }


def check_options(values: Any) -> None:
    for name, declared in options_of(values.__class__).items():
        declared.check(getattr(values, name))


def _many(kind: Any) -> Any:
    return Sequence[kind]


@dataclass(frozen=True)
class Settings:
    """The choices that are fixed when a model loads. `None` leaves a choice to the engine.

    A GB is 10^9 bytes. The backend "prefer-metal" takes Metal, or else warns and takes the CPU.
    So does "prefer-vulkan" with Vulkan, and "without-vulkan" is "auto" but for Vulkan.
    """

    backend: str = option(
        "auto",
        choices=(*BACKENDS, *PREFERRED, WITHOUT_VULKAN),
        help="Where to run. Without it, K3_METAL=1 tries Metal and then the CPU. "
        "K3_VK=1 or COLI_VULKAN=1 does so with Vulkan, and 0 keeps Vulkan off.",
    )
    bits: int | None = option(
        None,
        choices=BITS,
        variable="K3_BITS",
        help="How to hold float weights. By default 8, or 4 if this machine is too small for 8.",
    )
    exact: bool = option(
        False, help="Compute in float32, with the same bits for any threads, chunk and cache."
    )
    cache_bits: int | None = option(
        None,
        choices=(8, 16),
        help="How to hold attention's caches. By default 16; 8 takes about half the memory.",
    )
    threads: int | None = option(
        None, ge=1, le=MOST_THREADS, help="Compute threads. By default one for each core."
    )
    chunk: int | None = option(
        None,
        ge=1,
        variable="K3_CHUNK",
        help="The most prompt tokens that go through a layer at once.",
    )
    ctx: int | None = option(
        None, ge=1, variable="K3_MAXT", help="The most tokens in prompt and reply."
    )
    expert_cache: float | None = option(
        None,
        le=MOST_GIGABYTES,
        metavar="GB",
        variable="K3_EXPERT_GB",
        help="Memory for routed experts; 0 holds a single one.",
    )
    ram: float | None = option(
        None,
        le=MOST_GIGABYTES,
        metavar="GB",
        help="The most memory for the whole process. By default what is free.",
    )
    vram: float | None = option(
        None,
        le=MOST_GIGABYTES,
        metavar="GB",
        variable="K3_VK_GB",
        help="The most memory to take on the GPU. By default what is free.",
    )
    gpu: int | str | None = option(
        None,
        rule=Rule("a number or part of a name", _names_gpu),
        metavar="N|NAME",
        help="Run through Vulkan on the GPU with this number, or with this in its name.",
    )
    dirs: Sequence[Folder] = option(
        (),
        flags="--dir",
        variable="K3_DIRS",
        help="A folder with other shards, or copies of shards.",
    )
    cache_dir: Folder | None = option(
        None, help="Where quantized weights are kept for the next start."
    )
    # An engine alone takes no snapshots. `load` and the commands that generate turn this on.
    reuse: bool = option(
        False, flags="--reuse/--no-reuse", help="Resume a prompt from what earlier ones began with."
    )
    state_dir: Folder | None = option(
        None, help="Keep the snapshots for that here, across restarts."
    )
    state_size: float | None = option(
        None,
        le=MOST_GIGABYTES,
        metavar="GB",
        help=f"The most that they may take there. By default {DEFAULT_STATE_SIZE}.",
    )
    no_draft: bool = option(False, help="Never guess at tokens to check several in one pass.")
    draft: Folder | None = option(
        None, metavar="MODEL", help="A small model with the same vocabulary, to guess at tokens."
    )
    mtp: bool = option(
        True,
        flags="--mtp/--no-mtp",
        variable="MTP",
        help="Guess with the model's own prediction head, if it has one and there is room.",
    )
    reserved_bytes: int = 0  # of the budget, for the program around the model; no user sets it

    def __post_init__(self) -> None:
        check_options(self)
        if self.exact and self.cache_bits is not None:
            raise InputError(
                f"exact holds caches in float32, so cache_bits cannot be {self.cache_bits}"
            )
        if self.state_dir is not None and not self.reuse:
            raise InputError("state_dir keeps snapshots, so reuse cannot be off")
        if self.draft is not None and self.no_draft:
            raise InputError("draft names a model to guess at tokens, so no_draft cannot be on")
        if self.state_dir is None:
            self._ignore("state_size", "without a state_dir")
        if self.backend == "cpu":
            self._ignore("vram", "on the cpu backend")
        if self.backend in ("cpu", "metal", "cuda"):
            self._ignore("gpu", f"on the {self.backend} backend: it picks among Vulkan's devices")
        elif self.gpu is not None:
            object.__setattr__(self, "backend", "vulkan")

    @property
    def page_bits(self) -> int:
        """Of a number in an attention cache."""
        return 32 if self.exact else self.cache_bits or 16

    @property
    def shard_folders(self) -> list[Path]:
        """`dirs`, with `~` resolved."""
        return [expand_folder(folder) for folder in self.dirs]

    def _ignore(self, name: str, reason: str) -> None:
        if getattr(self, name) is not None:
            _log.warning("%s has no effect %s", name, reason)
            object.__setattr__(self, name, None)


@dataclass(frozen=True)
class Sampling:
    """How a reply's tokens are chosen. Penalties apply first, then temperature, then filters."""

    max_tokens: int | None = option(
        None,
        ge=1,
        flags="-n --max-tokens --ngen",
        variable="K3_MAX_TOK",
        help="The most tokens to generate. By default a chat may fill the context, "
        f"and plain text gets {RAW_MAX_TOKENS}.",
    )
    temperature: float = option(
        0.7,
        flags="--temp",
        metavar="T",
        variable="COLI_TEMP",
        from_model=True,
        help="Sampling temperature; 0 always takes the likeliest token.",
    )
    top_k: int = option(
        0, metavar="K", from_model=True, help="Keep the K likeliest tokens; 0 keeps all."
    )
    top_p: float = option(
        0.95,
        le=1,
        metavar="P",
        from_model=True,
        help="Keep the fewest tokens whose probabilities add up to P.",
    )
    min_p: float = option(
        0.0,
        le=1,
        metavar="P",
        from_model=True,
        help="Drop tokens less than P times as likely as the likeliest.",
    )
    seed: int | None = option(None, metavar="S", help="Make sampling repeatable.")
    stop: str | Sequence[str] | None = option(
        None, rule=NOT_EMPTY, help="End the answer before this text."
    )
    repetition_penalty: float = option(
        1.0,
        ge=0.01,
        le=100,
        metavar="R",
        from_model=True,
        help="Make the tokens of the prompt and the reply less likely; 1 is off.",
    )
    presence_penalty: float = option(
        0.0, ge=-2, le=2, metavar="P", help="Take this off the logit of each token in the reply."
    )
    frequency_penalty: float = option(
        0.0, ge=-2, le=2, metavar="P", help="The same, for each time that it is in the reply."
    )
    logit_bias: Biases | None = option(
        None,
        rule=Rule(f"token ids with numbers from -{MOST_BIAS} to {MOST_BIAS}", _are_biases),
        python_only=True,
        help="What to add to the logits of some tokens.",
    )
    logprobs: int | None = option(
        None,
        le=MOST_LOGPROBS,
        python_only=True,
        help="Give each token's logprob, and those of so many of the likeliest in its place.",
    )
    prompt_logprobs: bool = option(
        False, python_only=True, help="Give them for the prompt too, which is then not reused."
    )
    owner: str = option(
        "",
        python_only=True,
        help="Whose request this is. It reuses only what the same owner's requests computed.",
    )

    def __post_init__(self) -> None:
        check_options(self)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """From a caller's keyword arguments."""
        known = options_of(Sampling)
        for name in options:
            if name not in known:
                raise InputError(f"there is no option {name!r}: the options are {', '.join(known)}")
        return cls(**options)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


def sampling_fields(body: Mapping[str, Any]) -> SamplingOptions:
    """The sampling options that an HTTP request's body sets, not yet checked."""
    return {
        name: body[name]
        for name, declared in options_of(Sampling).items()
        if not declared.python_only and body.get(name) is not None
    }
