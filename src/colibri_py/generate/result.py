"""What a finished request returns."""

from dataclasses import dataclass, field
from typing import Literal

from colibri_py.text import ToolCall
from colibri_py.text.replies.pieces import Logprob

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Stats:
    """The cost of one request. Time that the caller spends between pieces is not counted.

    Among requests that run together, each counts the whole time and a share of the experts.

    Attributes:
        prompt_tokens: Tokens in the prompt.
        generated_tokens: Tokens generated, the stop id included.
        ttft_s: Seconds to the first token.
        decode_s: Seconds spent on the tokens after the first.
        prefill_tok_s: Prompt tokens per second, of those that were computed.
        decode_tok_s: Tokens per second after the first; `None` if there was only one.
        expert_hits: Experts that were in memory when needed.
        expert_misses: Experts that had to be read.
        disk_bytes: Bytes read from disk.
        cached_tokens: Prompt tokens that were resumed from a snapshot, and not computed.
        drafted_tokens: Guesses at the next tokens that a pass checked.
        accepted_tokens: Those that were right, and so needed no pass of their own.
    """

    prompt_tokens: int
    generated_tokens: int
    ttft_s: float
    decode_s: float
    prefill_tok_s: float
    decode_tok_s: float | None
    expert_hits: int
    expert_misses: int
    disk_bytes: int
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Result:
    """A whole reply.

    Attributes:
        prompt_ids: The prompt as the model saw it.
        ids: Every generated id, with the stop id if one ended the reply.
        text: The answer. Empty if the model has no tokenizer.
        reasoning: What the model thought before it answered a chat.
        tool_calls: The calls that the model completed.
        finish_reason: "length" at the limit of tokens, "tool_calls" if the model ended its turn
            after a call, and "stop" after any other stop id or a stop string.
        stats: Counts and timings.
        logprobs: One for each of `ids`, if they were asked for.
        prompt_logprobs: One for each of `prompt_ids` but the first, if they were asked for.
    """

    prompt_ids: list[int]
    ids: list[int]
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
