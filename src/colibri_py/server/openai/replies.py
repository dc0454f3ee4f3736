"""The envelope that OpenAI's chats and completions put around their choices."""

import time
from collections.abc import Iterator, Sequence

from colibri_py.generate.result import Result
from colibri_py.server.body import Json
from colibri_py.server.errors import ApiError
from colibri_py.server.openai.choices import Choice
from colibri_py.server.reply import Replies, data_event, new_id
from colibri_py.text import Piece


class Choices(Replies):
    """The choices are of one kind, and each prompt has `per_prompt` of them in a row."""

    def __init__(
        self,
        choices: Sequence[Choice],
        model_name: str,
        *,
        per_prompt: int,
        streamed: bool,
        with_usage: bool,
    ) -> None:
        super().__init__([choice.stream for choice in choices], streamed=streamed)
        self._choices = choices
        self._per_prompt = per_prompt
        self._with_usage = with_usage
        self._ended: dict[int, Result] = {}
        kind = choices[0]
        self._head = {
            "id": new_id(kind.id_prefix),
            "object": kind.chunk_object if streamed else kind.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    def body(self, results: list[Result]) -> Json:
        choices = [
            _entry(index, choice.whole(result))
            for index, (choice, result) in enumerate(zip(self._choices, results, strict=True))
        ]
        return self._head | {"choices": choices, "usage": self._usage(results)}

    def opening(self) -> Iterator[str]:
        for index, choice in enumerate(self._choices):
            yield from (self._chunk(index, fields) for fields in choice.opening())

    def events(self, index: int, news: Piece | Result) -> Iterator[str]:
        choice = self._choices[index]
        if isinstance(news, Piece):
            yield from (self._chunk(index, fields) for fields in choice.piece(news))
            return
        yield self._chunk(index, choice.closing(news))
        self._ended[index] = news
        if len(self._ended) < len(self._choices):
            return
        if self._with_usage:
            usage = self._usage([self._ended[each] for each in sorted(self._ended)])
            yield data_event(self._head | {"choices": [], "usage": usage})
        yield "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        # Not a comment, which clients' parsers drop before their idle timers see it.
        index = next(each for each in range(len(self._choices)) if each not in self._ended)
        return self._chunk(index, self._choices[index].nothing)

    def failure(self, error: ApiError) -> str:
        return data_event(error.for_openai())

    def _chunk(self, index: int, fields: Json) -> str:
        return data_event(self._head | {"choices": [_entry(index, fields)]})

    def _usage(self, results: list[Result]) -> Json:
        prompts = [result.stats for result in results[:: self._per_prompt]]
        prompt_tokens = sum(stats.prompt_tokens for stats in prompts)
        pairs = zip(self._choices, results, strict=True)
        generated = sum(choice.generated_tokens(result) for choice, result in pairs)
        accepted = sum(result.stats.accepted_tokens for result in results)
        drafted = sum(result.stats.drafted_tokens for result in results)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }


def _entry(index: int, fields: Json) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None, **fields}
