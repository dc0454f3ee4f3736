"""Read a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from colibri_py.errors import CheckpointError


def unreadable(path: Path, error: OSError) -> CheckpointError:
    """The error to raise when the system refuses a checkpoint's file."""
    if isinstance(error, FileNotFoundError):
        return CheckpointError(f"{path} is missing")
    return CheckpointError(f"{path} cannot be read: {error.strerror or error}")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a UTF-8 file, which may begin with a byte order mark."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content
