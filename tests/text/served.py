"""Tiny models on their default settings, asked through the server's readers with no socket."""

import json

import colibri_py
from colibri_py.server.anthropic.requests import read_message
from colibri_py.server.openai.requests import read_chat
from colibri_py.server.served_model import ServedModel
from colibri_py.text import load_tokenizer
from tests.support.tiny_models import write_granite, write_k3
from tests.text.chats import spell
from tests.text.test_glm import TEMPLATE, TOKENS
from tests.text.vocabularies import write_tokenizer_json_files


class Served:
    def __init__(self, folder, **settings):
        self.model = colibri_py.load(folder, **settings)
        self.served = ServedModel(self.model, "tiny")
        self.tokenizer = load_tokenizer(folder)

    def stream(self, reader, **body):
        (stream,) = reader(json.loads(json.dumps(body)), self.served).streams
        return stream

    def openai(self, messages, **body):
        return spell(self.tokenizer, self.stream(read_chat, messages=messages, **body).prompt_ids)

    def anthropic(self, messages, **body):
        stream = self.stream(read_message, messages=messages, **body)
        return spell(self.tokenizer, stream.prompt_ids)


def write_model(family, folder):
    if family == "k3":
        return write_k3(folder)
    if family == "granite":
        return write_granite(folder)
    write_granite(folder, vocab_size=320)
    write_tokenizer_json_files(folder, TEMPLATE, TOKENS)  # GLM's way of chatting
    return folder
