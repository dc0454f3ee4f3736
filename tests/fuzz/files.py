"""Fuzz targets for the files that colibri reads."""

import hashlib
import json
from pathlib import Path

import numpy as np

from colibri_py._native import Format, MatrixLayout
from colibri_py.cli.chat.saved import read_chat, write_chat
from colibri_py.memory.budget import plannable_memory
from colibri_py.memory.footprint import Footprint
from colibri_py.memory.planner import make_plan
from colibri_py.models.families import build, family_of
from colibri_py.models.stop_ids import stop_ids
from colibri_py.options import Settings
from colibri_py.runtime.backend import cpu_backend
from colibri_py.state.file import UnusableError
from colibri_py.text.tokenizers.base import decode
from colibri_py.text.tokenizers.config import TokenizerConfig
from colibri_py.text.tokenizers.from_tiktoken import read_tiktoken
from colibri_py.tools.forecast.sizes import prepared_bytes, token_work
from colibri_py.weights.config import Config
from colibri_py.weights.layouts import AS_STORED
from colibri_py.weights.sources.config_only import ConfigSource
from colibri_py.weights.sources.container import QUANTIZED_FORMATS, metadata_for, recorded_matrices
from colibri_py.weights.sources.gguf import header as gguf_header
from colibri_py.weights.sources.opening import open_source
from colibri_py.weights.sources.safetensors import LENGTH_BYTES, read_header
from tests.fuzz.target import Target, encoded
from tests.support.gguf_files import GraniteMoe
from tests.support.snapshots import SmallState
from tests.support.tiny_families import WRITERS
from tests.support.tiny_models import write_granite, write_k3
from tests.text.vocabularies import write_tiktoken_files


class SafetensorsHeader(Target):
    """An input that opens with a brace is a header, and any other a whole file."""

    DATA_BYTES = 68

    def __init__(self, folder):
        super().__init__(folder)
        tensors = {
            "a": {"dtype": "BF16", "shape": [2, 8], "data_offsets": [0, 32]},
            "b": {"dtype": "U8", "shape": [36], "data_offsets": [32, self.DATA_BYTES]},
        }
        recorded = metadata_for({"b": MatrixLayout.packed(Format.INT8_ROW, 1, 32)})
        headers = encoded(tensors, {"__metadata__": recorded, **tensors})
        self.seeds = [*headers, self._file_around(headers[0])]

    def read(self, data):
        content = self._file_around(data) if data.startswith(b"{") else data
        path = self.folder / "model.safetensors"
        path.write_bytes(content)
        for tensor in read_header(path, stamps={}).values():
            assert LENGTH_BYTES < tensor.offset <= tensor.offset + tensor.nbytes <= len(content)

    def _file_around(self, header):
        return len(header).to_bytes(LENGTH_BYTES, "little") + header + bytes(self.DATA_BYTES)


class GgufFile(Target):
    """An input is a file's start. Zeros follow it, and the model is then laid out."""

    def __init__(self, folder):
        super().__init__(folder)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        converter = GraniteMoe(write_granite(folder / "release", vocab_size=8, **sizes), "Q4_0")
        converter.metadata |= {
            "tokenizer.ggml.tokens": list("abcdefgh"),
            "granitemoe.attention.head_count_kv": [2],
            "nested": [[1.5], [2.5]],
        }
        self._path = converter.write(folder / "model.gguf")
        self._size = self._path.stat().st_size
        self.seeds = [self._path.read_bytes()[: gguf_header.read_header(self._path).size]]

    def read(self, data):
        content = data.ljust(self._size, b"\0")
        self._path.write_bytes(content)
        gguf_header._remembered.cache_clear()  # two writes may get the same times
        header = gguf_header.read_header(self._path)
        dict(header.metadata)
        for tensor in header.tensors.values():
            assert header.size <= tensor.offset <= tensor.offset + tensor.nbytes <= len(content)
        source = open_source(self._path)
        Footprint(build(source), source, AS_STORED, context=1)


class ContainerMetadata(Target):
    """An input is the record of a file's quantized matrices."""

    def __init__(self, folder):
        super().__init__(folder)
        self._metadata = metadata_for(
            {
                name: MatrixLayout.packed(kind, 4, 256, 64)
                for name, kind in QUANTIZED_FORMATS.items()
            }
        )
        self.seeds = [self._metadata["colibri.matrices"].encode()]

    def read(self, data):
        metadata = self._metadata | {"colibri.matrices": data.decode(errors="replace")}
        for layout in recorded_matrices(self.folder, metadata).values():
            assert 0 < layout.rows * layout.code_row_bytes <= layout.end


class ModelConfig(Target):
    """An input is a config.json, which is planned for as `colibri plan` does."""

    def __init__(self, folder):
        super().__init__(folder)
        models = []
        for number, write in enumerate([write_k3, write_granite, *WRITERS.values()]):
            models.append(folder / str(number))
            models[-1].mkdir(exist_ok=True)
            write(models[-1])
        self.seeds = encoded(*(json.loads((path / "config.json").read_text()) for path in models))
        self._settings = Settings(bits=4, ctx=64)
        self._budget = plannable_memory(cpu_backend(threads=1), self._settings)

    def read(self, data):
        (self.folder / "config.json").write_bytes(data)
        config = Config.read(self.folder)
        family_of(config)
        stop_ids(self.folder)
        source = ConfigSource(config)
        model = build(source)
        plan = make_plan(model, source, self._settings, self._budget)
        token_work(model, source, plan)
        assert source.release_bytes(model.manifest) > 0
        # What is prepared is loaded, so the plan has made room for every byte of it.
        prepared = prepared_bytes(model.manifest, source, plan.bits)
        assert prepared <= plan.trunk_bytes + plan.expert_bytes


class TiktokenVocabulary(Target):
    """An input is the end of a vocabulary. The lines of most single bytes come before it."""

    FIXED_LINES = 254
    TEXT = "aa ab, caf\N{LATIN SMALL LETTER E WITH ACUTE}\n12"

    def __init__(self, folder):
        super().__init__(folder)
        write_tiktoken_files(folder, ordinary_tokens=260)
        self._config = TokenizerConfig(folder)
        self._path = folder / "tiktoken.model"
        lines = self._path.read_bytes().splitlines(keepends=True)
        self._start = b"".join(lines[: self.FIXED_LINES])
        self.seeds = [b"".join(lines[self.FIXED_LINES :])]

    def read(self, data):
        self._path.write_bytes(self._start + data)
        tokenizer = read_tiktoken(self._path, self._config)
        assert decode(tokenizer, tokenizer.encode(self.TEXT, allow_control=False)) == self.TEXT
        decode(tokenizer, range(tokenizer.vocab_size))


class Snapshot(Target):
    """An input is a state file without its checksum, which is added so that it always holds."""

    refusals = (UnusableError,)  # which the folder of snapshots turns into a warning

    def __init__(self, folder):
        super().__init__(folder)
        self._state = SmallState()
        self.seeds = [
            self._state.snapshot_bytes(ids, logits)[: -hashlib.sha256().digest_size]
            for ids, logits in [([1], None), ([1, 2, 3], np.ones(5, np.float32))]
        ]

    def read(self, data):
        path = self.folder / "snapshot"
        path.write_bytes(data + hashlib.sha256(data).digest())
        self._state.restore(path)


class SavedConversation(Target):
    """Whatever opens can be saved again, and is then the same."""

    seeds = ((Path(__file__).parents[1] / "cli" / "chat_version_1.json").read_bytes(),)

    def read(self, data):
        path = self.folder / "chat.json"
        path.write_bytes(data)
        chat = read_chat(path)
        write_chat(path, chat)
        assert read_chat(path) == chat
