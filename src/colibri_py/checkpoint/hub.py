"""What talking to Hugging Face always needs: quiet, and one line for whatever goes wrong.

huggingface_hub is imported late, so that a run from a folder does not wait for it.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from colibri_py.errors import CheckpointError, ColibriError


@contextmanager
def talking_to_hub(hub_id: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        with _quiet_hub():
            yield
        return
    except ColibriError:
        raise
    except errors.GatedRepoError:
        reason = "Hugging Face gates it: accept its terms there, and log in or set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "Hugging Face has no such model (a private one needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError as error:
        reason = f"cannot be fetched from Hugging Face: {_first_line(error.__cause__ or error)}"
    except Exception as error:  # the hub lets through the errors of its HTTP client, which varies
        reason = f"its download failed: {_first_line(error)}"
    raise CheckpointError(f"{hub_id} is not a folder, and {reason}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _quiet_hub() -> Iterator[None]:
    """Hold back the hub's warnings, and its progress bars unless stderr is a terminal."""
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    # The variable, where set, overrules these calls, and the hub warns about them.
    user_chose = "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ
    hide_bars = not (user_chose or sys.stderr.isatty() or are_progress_bars_disabled())
    logger.setLevel(logging.ERROR)
    if hide_bars:
        disable_progress_bars()
    try:
        yield
    finally:
        logger.setLevel(level)
        if hide_bars:
            enable_progress_bars()
