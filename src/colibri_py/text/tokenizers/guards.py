"""A `tokenizer.json` is a small program for the tokenizers library, and may come from anyone."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from colibri_py.errors import CheckpointError

_STAGES = ("normalizer", "pre_tokenizer", "post_processor")
_MOST_STAGE_CHARACTERS = 10_000
_MOST_GROWTH = 64
_INSERTED_TEXTS = ("content", "prepend", "replacement", "precompiled_charsmap")


@contextmanager
def blaming_tokenizer(path: Path) -> Iterator[None]:
    """The library raises a plain Exception, or for a panic a class that cannot be imported."""
    try:
        yield
    except MemoryError:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise CheckpointError(f"{path} is not a valid tokenizer: {error}") from None


def check_stages(description: dict[str, Any]) -> None:
    """Raises ValueError if the steps around the vocabulary could make a prompt far longer."""
    stages = [description.get(name) for name in _STAGES]
    if len(json.dumps(stages)) > _MOST_STAGE_CHARACTERS:
        raise ValueError(f"its steps take more than {_MOST_STAGE_CHARACTERS:,} characters")
    if _growth(stages) > _MOST_GROWTH:
        raise ValueError(f"its steps could make a text more than {_MOST_GROWTH} times as long")


def _growth(steps: object) -> int:
    """Each step works on the result of the one before, so their factors multiply."""
    if isinstance(steps, list):
        return math.prod(map(_growth, steps))
    if not isinstance(steps, dict):
        return 1
    if steps.get("type") == "ByteLevel":
        return 2
    inserted = sum(len(str(steps.get(key, ""))) for key in _INSERTED_TEXTS)
    return (1 + inserted) * _growth(list(steps.values()))
