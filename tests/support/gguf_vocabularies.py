"""A folder's tokenizer as GGUF metadata, in the form that llama.cpp's converter gives it."""

import base64
import json

import gguf

from colibri_py.text.tokenizers.from_json import BYTE_LEVEL_ALPHABET

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def vocabulary_metadata(folder, *, model="gpt2", pre="gpt-2", rows=0):
    """The keys under `tokenizer`, with tokens up to the head's `rows`."""
    config = json.loads((folder / "tokenizer_config.json").read_text())
    if (folder / "tiktoken.model").exists():
        keys = _from_tiktoken(folder, config)
    else:
        keys = _from_json(folder, model, pre)
    tokens = keys["tokens"]
    keys["token_type"] += [UNUSED] * (rows - len(tokens))
    tokens += [f"[PAD{token}]" for token in range(len(tokens), rows)]
    for key, role in _ROLES.items():
        if config.get(key) in tokens:
            keys[f"{role}_token_id"] = tokens.index(config[key])
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | {"tokenizer.chat_template": config.get("chat_template")}


def write_metadata(path, metadata):
    """A file with no tensors. A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def _from_json(folder, model, pre):
    description = json.loads((folder / "tokenizer.json").read_text())
    added = {entry["content"]: entry for entry in description["added_tokens"]}
    ids = description["model"]["vocab"] | {text: entry["id"] for text, entry in added.items()}
    tokens = sorted(ids, key=ids.get)
    types = [BYTE if token.startswith("<0x") else NORMAL for token in tokens]
    for entry in added.values():
        types[entry["id"]] = CONTROL if entry["special"] else USER_DEFINED
    merges = [
        pair if isinstance(pair, str) else " ".join(pair) for pair in description["model"]["merges"]
    ]
    keys = {"model": model, "tokens": tokens, "token_type": types}
    if model == "llama":
        return keys | {"pre": "default", "scores": [-float(token) for token in range(len(tokens))]}
    return keys | {"pre": pre if model == "gpt2" else None, "merges": merges}


def _from_tiktoken(folder, config):
    letters = {byte[0]: letter for letter, byte in BYTE_LEVEL_ALPHABET.items()}
    lines = (folder / "tiktoken.model").read_text().splitlines()
    tokens = ["".join(map(letters.get, base64.b64decode(line.split()[0]))) for line in lines]
    named = config["added_tokens_decoder"]
    controls = [
        named.get(str(token), {}).get("content", f"<|reserved_token_{token}|>")
        for token in range(len(tokens), len(tokens) + 256)
    ]
    types = [NORMAL] * len(tokens) + [CONTROL] * len(controls)
    return {"model": "gpt2", "pre": "kimi-k2", "tokens": tokens + controls, "token_type": types}
