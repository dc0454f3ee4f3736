"""Granite's template tells it the date, which can change a reply. Run this in place of colibri."""

from datetime import datetime
from unittest import mock

from colibri_py.cli import main


def on_a_fixed_day():
    clock = mock.Mock(now=lambda: datetime(2026, 12, 31))
    return mock.patch("colibri_py.text.chat.templates.template.datetime", clock)


if __name__ == "__main__":
    with on_a_fixed_day():
        main(prog_name="colibri")
