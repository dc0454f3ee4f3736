"""The tokenizer, chat format, stop ids and sampling of a GGUF file."""

import pytest
import tokenizers

from colibri_py.errors import CheckpointError
from colibri_py.hub.locate import locate
from colibri_py.models.families import family_named
from colibri_py.models.stop_ids import stop_ids
from colibri_py.text import ChatRequest, load_chat_format, load_tokenizer
from colibri_py.text.enforce.enforcer import Enforcer
from colibri_py.text.generation_config import model_sampling
from colibri_py.text.tokenizers.gguf.splitting import SPLITTINGS
from tests.support.gguf_vocabularies import NORMAL, vocabulary_metadata, write_metadata
from tests.text.chats import controls, spell, user
from tests.text.gemma import write_sentencepiece_files
from tests.text.vocabularies import TEMPLATE, write_tiktoken_files, write_tokenizer_json_files

TEXTS = [
    *(
        "",
        " ",
        "the user",
        " the use  the",
        "it's I'LL 12345 x=3.14",
        "def f(x):\n\treturn {x}\r\n",
    ),
    *("蜂鸟 привет مَرْحَبًا नमस्ते 🐦👩\u200d👧", "é e\u0301 \u212b ﬁ", "a\xa0\u3000b   \n\n\n"),
    "a<|end_of_text|> b<|im_end|><|tool_call|><eos> c[EOS]<|open|><think>   d",
]


def byte_level(folder, template=TEMPLATE, added_tokens=("<think>", "   ")):
    write_tokenizer_json_files(folder, template, added_tokens)
    return vocabulary_metadata(folder, rows=300)


def llama_2(folder):
    write_sentencepiece_files(folder, opening_space=True, chat_template="{{ messages[0].content }}")
    return vocabulary_metadata(folder, model="llama") | {"tokenizer.ggml.add_bos_token": False}


def gemma_4(folder):
    return vocabulary_metadata(write_sentencepiece_files(folder), model="gemma4")


def kimi(folder):
    write_tiktoken_files(folder, ordinary_tokens=400)
    return vocabulary_metadata(folder, rows=700)


def write(folder, metadata, **changes):
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return write_metadata(folder / "model.gguf", metadata | changes)


def chat_format_of(path, model_type="granitemoe"):
    return load_chat_format(path, family_named(model_type).chat, load_tokenizer(path))


def assert_alike(path, folder, model_type):
    ours, original = load_tokenizer(path), load_tokenizer(folder)
    for allow_control in True, False:
        for text in TEXTS:
            expected = original.encode(text, allow_control=allow_control)
            assert ours.encode(text, allow_control=allow_control) == expected, text
    assert (ours.vocab_size, ours.control_ids) == (original.vocab_size, original.control_ids)
    ids = range(ours.vocab_size + 50)
    assert [*map(ours.token_bytes, ids)] == [*map(original.token_bytes, ids)]
    request = ChatRequest([user(TEXTS[-1])])
    ours, original = chat_format_of(path, model_type), chat_format_of(folder, model_type)
    assert (ours.render(request), ours.stop_ids) == (original.render(request), original.stop_ids)


@pytest.mark.parametrize(
    ("make", "model_type"),
    [(byte_level, "granitemoe"), (llama_2, "llama"), (gemma_4, "gemma4"), (kimi, "kimi_k3")],
)
def test_a_file_reads_and_chats_as_its_folder_does(tmp_path, make, model_type):
    assert_alike(write(tmp_path, make(tmp_path)), tmp_path, model_type)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("olmo", "I|'|LL| goOn| 1234| e|\u0301|t|;|\n|/"),
        ("smollm", "I|'|LL| goOn| |1|2|3|4| e|\u0301|t|;|\n|/"),
        ("llama-bpe", "I|'LL| goOn| |123|4| e|\u0301t|;\n|/"),
        ("qwen2", "I|'LL| goOn| |1|2|3|4| e|\u0301t|;\n|/"),
        ("qwen35", "I|'LL| goOn| |1|2|3|4| e\u0301t|;\n|/"),
        ("gpt-4o", "I'LL| go|On| |123|4| e\u0301t|;\n/"),
        ("tekken", "I|'LL| go|On| |1|2|3|4| e\u0301t|;\n/"),
        ("deepseek-llm", "I|'|LL| goOn| |1234| e|\u0301|t|;|\n|/"),
    ],
)
def test_a_name_says_where_words_end(name, words):
    patterns = map(tokenizers.Regex, SPLITTINGS[name].patterns)
    steps = [tokenizers.pre_tokenizers.Split(pattern, "isolated") for pattern in patterns]
    found = tokenizers.pre_tokenizers.Sequence(steps).pre_tokenize_str(words.replace("|", ""))
    assert "|".join(word for word, _ in found) == words


@pytest.mark.parametrize(("name", "count"), [("glm4", 1), ("dbrx", 3)])
def test_some_names_take_a_word_that_merging_misses(tmp_path, name, count):
    path = write(tmp_path, byte_level(tmp_path), pre=name, merges=["t h"])
    assert len(load_tokenizer(path).encode(" the", allow_control=False)) == count


def test_runs_of_spaces_with_one_score_fill_from_the_left(tmp_path):
    tokens = ["▁▁", "▁▁▁▁", "▁▁▁", "▁"]
    path = write(tmp_path, {}, model="llama", tokens=tokens, scores=[-1e9] * 4)
    assert load_tokenizer(path).encode(" " * 7, allow_control=False) == [1, 2]


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}", "<bos>"])
def test_a_prompt_and_a_chat_have_one_bos(tmp_path, opening):
    template = {"tokenizer.chat_template": opening + "{{ messages[0].content }}"}
    path = write(tmp_path, llama_2(tmp_path) | template, add_bos_token=None)
    tokenizer = load_tokenizer(path)
    chat = chat_format_of(path).render(ChatRequest([user("the")]))
    for ids in chat, tokenizer.encode_prompt("the"), tokenizer.encode_prompt("<bos>the"):
        assert spell(tokenizer, ids) == "<bos> the"


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|eot_id|>", "<|eom_id|>"], ["<|python_tag|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
        (["<|end|>", "<|im_end|>"], ["<|im_start|>"]),
    ],
)
def test_every_end_of_a_turn_stops(tmp_path, ends, others):
    metadata = byte_level(tmp_path, added_tokens=[*ends, *others, "<|user|>"])
    path = write(tmp_path, metadata, eot_token_id=267 + len(ends + others))
    stops = map(load_tokenizer(path).token_bytes, stop_ids(path))
    assert {*map(bytes.decode, stops)} == {"<|end_of_text|>", "<|user|>", *ends}


def test_a_wrong_type_or_role_makes_no_marker_text_and_no_text_a_marker(tmp_path):
    metadata = byte_level(tmp_path, added_tokens=["<|im_end|>", "</s>"])
    metadata["tokenizer.ggml.token_type"][267:269] = NORMAL, NORMAL
    path = write(tmp_path, metadata, padding_token_id=1)
    tokenizer = load_tokenizer(path)
    ids = tokenizer.encode("!</s><|im_end|>", allow_control=True)
    assert (controls(tokenizer, ids), stop_ids(path)) == (["<|im_end|>"], {0, 267})


def test_tools_take_their_own_template_and_files_beside_count_for_nothing(tmp_path):
    templates = {"tokenizer.chat_template.tool_use": "offered {{ tools[0].function.name }}"}
    path = write(tmp_path, byte_level(tmp_path, "plain") | templates)
    for name in "chat_template.jinja", "added_tokens.json", "special_tokens_map.json":
        (tmp_path / name).write_text("another model's")
    tools = [{"type": "function", "function": {"name": "f"}}]
    requests = ChatRequest([user("?")]), ChatRequest([user("?")], tools=tools)
    prompts = map(chat_format_of(path).render, requests)
    assert [spell(load_tokenizer(path), ids) for ids in prompts] == ["plain", "offered f"]


def test_a_grammar_allows_no_padding(tmp_path):
    tokenizer = load_tokenizer(write(tmp_path, byte_level(tmp_path)))
    enforcer = Enforcer(tokenizer, 300, tokenizer.stop_ids)
    mask = enforcer.for_text({"type": "regex", "pattern": r"[\[x].*"}).mask()
    assert {*map(tokenizer.token_bytes, mask.nonzero()[0].tolist())} == {b"[", b"x"}


@pytest.mark.parametrize("model", ["none", None])
def test_a_file_may_have_no_tokenizer(tmp_path, model):
    path = write(tmp_path, {}, model=model)
    assert (load_tokenizer(path), stop_ids(path), model_sampling(path)) == (None, set(), {})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "t5"}, "tokenizer.ggml.model is 't5'"),
        ({"model": None}, "tokenizer.ggml.model is missing"),
        ({"pre": "newer"}, "tokenizer.ggml.pre is 'newer'"),
        ({"pre": "default"}, "tokenizer.ggml.pre is 'default'"),
        ({"pre": None}, "tokenizer.ggml.pre is missing"),
        ({"pre": 3}, "pre must be a string"),
        ({"tokens": [1, 2]}, "tokens must be a list of strings"),
        ({"tokens": ["a", "a"]}, "has 'a' more than once"),
        ({"token_type": [1]}, "token_type has 1 entries for 269 tokens"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["no such"]}, "is not a valid tokenizer"),
        ({"model": "llama"}, "scores is missing"),
        ({"eos_token_id": "0"}, "eos_token_id must be an integer"),
        ({"pre": "kimi-k2", "tokens": ["a"]}, "no token for the byte 0x00"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=f"model.gguf.*{message}"):
        load_tokenizer(write(tmp_path, byte_level(tmp_path), **changes))


def test_sampling_is_the_files(tmp_path):
    values = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.05, "mirostat": 0}
    path = write(tmp_path, {f"general.sampling.{key}": value for key, value in values.items()})
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    assert model_sampling(path) == expected
    path = write_metadata(tmp_path / "wrong.gguf", {"general.sampling.top_p": 7.0})
    with pytest.raises(CheckpointError, match=r"wrong\.gguf: top_p"):
        model_sampling(path)


@pytest.mark.real_model
def test_smollm_is_as_its_folder(tmp_path):
    folder = locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert_alike(write(tmp_path, vocabulary_metadata(folder, pre="smollm")), folder, "llama")


@pytest.mark.real_model
def test_granite_is_as_its_folder_but_for_spaces_before_a_number(tmp_path, granite):
    path = write(tmp_path, vocabulary_metadata(granite, pre="refact"))
    assert_alike(path, granite, "granitemoe")
    for model, spaces in (path, [b"   "]), (granite, [b"  ", b" "]):
        tokenizer = load_tokenizer(model)
        assert [*map(tokenizer.token_bytes, tokenizer.encode_prompt("   1"))] == [*spaces, b"1"]
