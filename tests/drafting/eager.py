"""The real command, with a gate that takes every draft."""

import pytest

from colibri_py.cli import main
from tests.drafting.oracle import free_drafts

if __name__ == "__main__":
    free_drafts(pytest.MonkeyPatch())
    main()
