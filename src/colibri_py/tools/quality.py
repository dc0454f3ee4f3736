"""How far one way of running a model is from another, by the method of llama-perplexity."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from colibri_py.engine import Cursor, Engine
from colibri_py.errors import InputError
from colibri_py.text import Tokenizer

WINDOW = 512

Floats = NDArray[np.float32]


class Prediction(NamedTuple):
    logits: Floats  # [vocab]
    next_id: int  # the token that does follow


@dataclass(frozen=True)
class Quality:
    """Means over the scored tokens. `kl` is in nats, with the reference as the truth."""

    scored_tokens: int
    perplexity: float
    reference_perplexity: float
    kl: float
    kl_error: float  # the standard error of that mean
    same_top_token: float


def text_windows(path: Path, tokenizer: Tokenizer, most: int) -> list[list[int]]:
    """The file's first whole windows, each starting as a prompt of this model does."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    opening = tokenizer.encode_prompt("")
    ids = opening + tokenizer.encode(text, allow_control=False)
    if len(ids) < WINDOW:
        raise InputError(f"{path} has {len(ids)} tokens, but a window takes {WINDOW}")
    starts = range(0, len(ids) - WINDOW + 1, WINDOW)[:most]
    return [opening + ids[start + len(opening) : start + WINDOW] for start in starts]


def predictions(
    engine: Engine, windows: Sequence[list[int]], progress: Callable[[float], None] | None = None
) -> Iterator[Prediction]:
    """For the last 256 tokens of each window, so that every one has some context."""
    for done, ids in enumerate(windows):
        if progress:
            progress(done / len(windows))
        first = max(len(ids) // 2, len(ids) - WINDOW // 2)
        cursor = Cursor(engine)
        cursor.prefill(ids[:first])
        logits = cursor.prefill(ids[first:], all_logits=True)
        yield from map(Prediction, logits, ids[first + 1 :])


class Reference:
    """Logits in a nameless file, so that their model can be unloaded and memory stays bounded."""

    def __init__(self, predicted: Iterable[Prediction], folder: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by __exit__)
        try:
            for logits, _ in predicted:
                self._file.write(logits.data)
        except BaseException:
            self._file.close()
            raise

    def judge(self, predicted: Iterable[Prediction]) -> Quality:
        """`predicted` covers the same tokens as the reference, in the same order."""
        self._file.seek(0)
        scores = []
        for logits, next_id in predicted:
            reference = np.frombuffer(self._file.read(logits.nbytes), np.float32)
            ours, truth = _log_softmax(logits), _log_softmax(reference)
            kl = np.sum(np.exp(truth) * (truth - ours))
            scores.append((-ours[next_id], -truth[next_id], kl, ours.argmax() == truth.argmax()))
        surprise, reference_surprise, kls, same_top = np.array(scores).T
        return Quality(
            scored_tokens=len(scores),
            perplexity=float(np.exp(surprise.mean())),
            reference_perplexity=float(np.exp(reference_surprise.mean())),
            kl=float(kls.mean()),
            kl_error=float(kls.std()) / math.sqrt(len(scores)),
            same_top_token=float(same_top.mean()),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
