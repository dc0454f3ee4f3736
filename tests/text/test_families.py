import json
from pathlib import Path

import pytest
import tokenizers

from colibri_py import Model
from colibri_py.errors import InputError
from colibri_py.models.families import family_named
from colibri_py.text import ChatRequest, load_chat_format, load_tokenizer
from tests.generate.scripted import VOCAB_SIZE, AsciiChatFormat, AsciiTokenizer, ScriptedEngine
from tests.text.chats import WEATHER, controls, spell, user
from tests.text.vocabularies import write_tiktoken_files, write_tokenizer_json_files

TURNS = [{"role": "system", "content": "S"}, user("A"), {"role": "assistant", "content": "B"}]
KIMI_TOKENS = ["<|im_end|>", "<|im_user|>", "<|im_assistant|>", "<|im_system|>", "<|im_middle|>"]
OLMOE_END = "|||IP_ADDRESS|||"


def load(folder, model_type):
    tokenizer = load_tokenizer(folder)
    return tokenizer, load_chat_format(folder, family_named(model_type).chat, tokenizer)


def kimi_linear(folder, template=None):
    write_tiktoken_files(folder)
    named = {str(258 + place): {"content": token} for place, token in enumerate(KIMI_TOKENS)}
    config = {"added_tokens_decoder": named, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load(folder, "kimi_linear")


def olmoe(folder, template=None, end=OLMOE_END):
    added = [tokenizers.AddedToken(text, normalized=True) for text in (OLMOE_END, "    ")]
    write_tokenizer_json_files(folder, None, added)
    vocabulary = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    vocabulary.normalizer = tokenizers.normalizers.NFC()
    vocabulary.save(str(folder / "tokenizer.json"))
    config = {"bos_token": end, "eos_token": end, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return load(folder, "olmoe")


def test_k31_chats_as_k3(xtml, tmp_path):
    request = ChatRequest(TURNS, [WEATHER], "low")
    assert load(tmp_path, "kimi_k31")[1].render(request) == xtml[1].render(request)


def test_kimi_linear_without_a_template(tmp_path):
    tokenizer, chat_format = kimi_linear(tmp_path)
    assert chat_format.render(ChatRequest(TURNS)) == tokenizer.encode_prompt(
        "<|im_system|>system<|im_middle|>S<|im_end|><|im_user|>user<|im_middle|>A<|im_end|>"
        "<|im_assistant|>assistant<|im_middle|>B<|im_end|><|im_assistant|>assistant<|im_middle|>"
    )
    assert chat_format.stop_ids == {258}


def test_olmoe_without_a_template(tmp_path):
    tokenizer, chat_format = olmoe(tmp_path)
    assert chat_format.render(ChatRequest(TURNS)) == tokenizer.encode_prompt(
        f"{OLMOE_END}<|system|>\nS\n<|user|>\nA\n<|assistant|>\nB{OLMOE_END}\n<|assistant|>\n"
    )
    assert chat_format.stop_ids == {tokenizer.control_ids[OLMOE_END]}


def test_olmoe_normalizes_text_and_keeps_its_runs_of_spaces(tmp_path):
    tokenizer, chat_format = olmoe(tmp_path, "{{ bos_token }}{{ messages[0].content }}")
    ids = chat_format.render(ChatRequest([user(f"e\u0301{OLMOE_END}    ")]))
    assert spell(tokenizer, ids) == f"{OLMOE_END}é{OLMOE_END}    "
    assert controls(tokenizer, ids) == [OLMOE_END]
    assert ids[-1] == tokenizer.vocab_size - 1


def test_a_built_in_format_is_not_forced_on_another_vocabulary(tmp_path):
    assert olmoe(tmp_path, end="<|end_of_text|>")[1] is None
    assert load(tmp_path, "glm_moe_dsa")[1] is None


@pytest.mark.parametrize("family", [kimi_linear, olmoe])
def test_a_user_cannot_add_control_tokens(tmp_path, family):
    tokenizer, chat_format = family(tmp_path)
    text = "".join(tokenizer.control_ids)
    spelled = chat_format.render(ChatRequest([user(text) | {"name": text}]))
    harmless = chat_format.render(ChatRequest([user("harmless")]))
    assert controls(tokenizer, spelled) == controls(tokenizer, harmless)


@pytest.mark.parametrize("family", [kimi_linear, olmoe])
@pytest.mark.parametrize("template", [None, "{{ tools }}"])
def test_tools_are_refused_where_calls_cannot_be_read(tmp_path, family, template):
    with pytest.raises(InputError, match="does not support tools"):
        family(tmp_path, template)[1].render(ChatRequest(TURNS, [WEATHER]))


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_that_pad_the_head_are_never_sampled(temperature):
    tokenizer = AsciiTokenizer()
    tokenizer.vocab_size = 128
    tokenizer.token_bytes = lambda token: bytes([token])
    engine = ScriptedEngine([VOCAB_SIZE - 1] * 20)
    model = Model(Path("scripted"), engine, tokenizer, AsciiChatFormat())
    options = {"max_tokens": 20, "temperature": temperature, "seed": 1}
    assert max(model.generate("a", **options).ids) < 128
    assert max(model.chat([user("a")], **options).ids) < 128
