"""Checks that the schemas of all the APIs share."""

from collections.abc import Mapping
from typing import Any

from pydantic import AfterValidator

from colibri_py.errors import InputError

_MAX_STOP_CHARACTERS = 10_000  # They stay in the queue, and are sought after every token.

# What other servers can do to a reply and this one cannot, with the values that do nothing.
# A field that only tunes one of these, such as `mirostat_tau`, does nothing alone.
OTHER_SERVERS: dict[str, tuple[object, ...]] = {
    # llama.cpp, Ollama and their front ends
    **dict.fromkeys(("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("dynatemp_range", "smoothing_factor", "top_a", "n_probs", "n_indent"), (0,)),
    **dict.fromkeys(("typical_p", "typical", "tfs_z", "tfs", "n_cmpl"), (1,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (0, -1)),
    **dict.fromkeys(("samplers", "lora", "grammar_triggers"), ([],)),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "grammar_lazy": (False,),
    "reasoning_format": ("auto", "deepseek"),
    # vLLM and SGLang
    **dict.fromkeys(("min_tokens", "min_new_tokens", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("ignore_eos", "use_beam_search", "return_token_ids"), (False,)),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim"), (False,)),
    "prompt_logprobs": (),
    **dict.fromkeys(("stop_token_ids", "bad_words", "logits_processors", "documents"), ([],)),
    **dict.fromkeys(("allowed_token_ids", "logprob_token_ids", "stop_regex"), ([],)),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_embeds", "repetition_detection"), ()),
    **dict.fromkeys(("chat_template", "guided_whitespace_pattern", "structural_tag"), ("",)),
    "return_tokens_as_token_ids": (False,),
    "length_penalty": (1,),
    "include_reasoning": (True,),
}


def only_supported(
    fields: Mapping[str, Any], harmless_values: Mapping[str, tuple[object, ...]], where: str = ""
) -> Mapping[str, Any]:
    """Refuses a field that would change the answer, unless its value is one that does not."""
    for name, harmless in harmless_values.items():
        if fields.get(name) is not None and fields[name] not in harmless:
            raise InputError(f"{where}{name} is not supported: leave it out")
    return fields


def _check_stop(stop: object) -> object:
    texts = stop if isinstance(stop, list) else [stop]
    if sum(len(text) for text in texts if isinstance(text, str)) > _MAX_STOP_CHARACTERS:
        raise InputError(f"it has more than {_MAX_STOP_CHARACTERS} characters in all")
    return stop


FewStopCharacters = AfterValidator(_check_stop)
