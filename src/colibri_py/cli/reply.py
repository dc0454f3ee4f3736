"""Printing a reply as it is generated."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from colibri_py.cli.terminal import Channel

if TYPE_CHECKING:
    from colibri_py import Piece, Stats, Stream


def print_pieces(pieces: Iterable[Piece]) -> None:
    """Reasoning goes to stderr; the answer, and a line of JSON for each tool call, to stdout."""
    answer, reasoning = Channel(sys.stdout), Channel(sys.stderr, dim=True)
    try:
        for piece in pieces:
            reasoning.write(piece.reasoning)
            if piece.text or piece.tool_calls:
                reasoning.end_line()
            answer.write(piece.text)
            for call in piece.tool_calls:
                answer.end_line()
                answer.write(json.dumps(dataclasses.asdict(call)) + "\n")
    finally:
        reasoning.end_line()
        answer.end_line()


def print_ids(stream: Stream) -> None:
    """Print the ids on one line, those already generated first."""
    line = Channel(sys.stdout)
    try:
        line.write(" ".join(map(str, stream.ids)))
        for _ in stream:
            line.write(f" {stream.ids[-1]}")
    finally:
        line.end_line()


def speed_line(stats: Stats) -> str:
    prompt = f"prompt: {_tokens(stats.prompt_tokens)}"
    if stats.cached_tokens:
        prompt += f" ({stats.cached_tokens} cached)"
    if stats.cached_tokens < stats.prompt_tokens:
        prompt += f" at {rate_text(stats.prefill_tok_s)}"
    reply = f"reply: {_tokens(stats.generated_tokens)}"
    if stats.decode_tok_s is not None:
        reply += f" at {rate_text(stats.decode_tok_s)}"
    if stats.drafted_tokens:
        reply += f" ({stats.accepted_tokens} of {stats.drafted_tokens} drafted were accepted)"
    return f"{prompt}; {reply}"


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"


def rate_text(tok_s: float) -> str:
    return f"{tok_s:.1f} tok/s" if tok_s >= 1 else f"{tok_s:.2g} tok/s"
