"""Every name that version 0.1.0 showed its users still works. More may come, but none may go."""

import inspect
import json
import logging
import os
import re
from pathlib import Path

import numpy as np
import pytest

import colibri_py
from colibri_py import ops
from colibri_py.cli import main
from colibri_py.tools.profiling.limits import Limits
from tests.cli.command import as_json, colibri, succeed
from tests.server.process import ask, serving

ERRORS = "CheckpointError InputError ComputeError DeviceError"
OPERATIONS = """
    Backend Expert Format PendingMoe Weights add attention attn_res_mix clamp cpu_backend dequantize
    embed gpu_backend index_select instruction_sets kda_conv_silu kda_l2_norm kda_state kda_step
    kv_clear kv_write layer_norm matmul moe_block_begin moe_block_end quantize rms_norm rope rotate
    route sigmoid_gate silu_gate situ_gate"""
MODEL = """
    generate chat stream stream_chat logits close folder vocab_size context summary has_tokenizer
    can_chat"""
RESULT = "prompt_ids ids text reasoning tool_calls finish_reason stats"
STATS = """
    prompt_tokens cached_tokens generated_tokens ttft_s prefill_tok_s decode_s decode_tok_s
    expert_hits expert_misses disk_bytes"""

_LOADING = """--backend --bits --exact --cache-bits --threads --chunk --ctx --expert-cache
    --ram --vram
    --dir --cache-dir"""
_KEEPING = f"{_LOADING} --reuse --no-reuse --state-dir --state-size -y --yes"
_SAMPLING = "-n --max-tokens --ngen --temp --top-k --top-p --min-p --seed --stop"
FLAGS = {
    "run": f"--chat --raw --ids --system --think --json {_SAMPLING} {_KEEPING}",
    "chat": f"--system --think {_SAMPLING} {_KEEPING}",
    "serve": f"""--host --port --api-key --allow-no-key --allowed-host --model-id --max-queue
        --max-body --keep-alive {_KEEPING}""",
    "plan": f"--json {_LOADING}",
    "check": "--deep --dir",
    "convert": "--bits --expert-format --dir --threads -y --yes",
    "bench": f"""--synthetic --layers --experts --trace --stream -p --prompt-tokens -n --tokens -r
        --repeats -d --depth --profile --quality --windows -y --yes --json {_LOADING}""",
    "verify": f"--compile-only -y --yes --json {_LOADING}",
}
FLAG_VARIABLES = """
    COLI_TEMP K3_BITS K3_CHUNK K3_DIRS K3_EXPERT_GB K3_MAX_TOK K3_MAXT K3_METAL K3_THINK"""
CHECK = "name max_abs mae error tolerance bits_equal first_bad_row"
OPERATION_ROW = "operation calls seconds share_of_time bytes multiply_adds share_of_limit bound"


def assert_has(holder, names):
    present = holder if isinstance(holder, dict | set) else dir(holder)
    assert [name for name in names.split() if name not in present] == []


def test_the_package():
    names = f"load Model Stream Piece ToolCall Result Stats ColibriError ops {ERRORS}"
    for module, expected in (colibri_py, names), (ops, OPERATIONS):
        assert_has({name: getattr(module, name) for name in module.__all__}, expected)
    for name in ERRORS.split():
        assert issubclass(getattr(colibri_py, name), colibri_py.ColibriError)
    assert issubclass(colibri_py.InputError, ValueError)
    assert issubclass(colibri_py.DeviceError, colibri_py.ComputeError)
    assert_has(dict(inspect.signature(colibri_py.ToolCall).parameters), "name arguments")


def test_the_members_and_arguments(tiny_k3, tmp_path):
    fractions = []
    loading = {"backend": "cpu", "bits": 8, "exact": False, "threads": 2, "chunk": 16, "ctx": 2048}
    loading |= {"cache_bits": 16}
    loading |= {"expert_cache": 1, "ram": 4, "vram": None, "dirs": [tiny_k3], "cache_dir": tmp_path}
    loading |= {"reuse": True, "state_dir": tmp_path / "state", "state_size": 1, "yes": True}
    sampling = {"max_tokens": 2, "temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0.1}
    sampling |= {"seed": 0, "stop": ["never"]}
    chat = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
        "think": "low",
        "tool_choice": "auto",
        "response_format": {"type": "json_object"},
    }
    with colibri_py.load(model=tiny_k3, progress=fractions.append, **loading) as model:
        assert isinstance(model, colibri_py.Model) and fractions.pop() == 1
        assert_has(model, MODEL)
        assert model.logits(ids=[1, 2]).shape == (2, model.vocab_size)
        for whole, piecewise, request in (
            (model.generate, model.stream, {"prompt": "Hi"}),
            (model.chat, model.stream_chat, chat),
        ):
            fractions.clear()
            stream = piecewise(**request, **sampling, progress=fractions.append)
            piece, *_ = stream
            result = whole(**request, **sampling)
            assert fractions and result.prompt_ids == stream.prompt_ids
            for value, kind, names in (
                (stream, colibri_py.Stream, "prompt_ids ids result stop_string cancel"),
                (piece, colibri_py.Piece, "text reasoning tool_calls"),
                (result, colibri_py.Result, RESULT),
                (result.stats, colibri_py.Stats, STATS),
            ):
                assert isinstance(value, kind)
                assert_has(value, names)


def test_prefer_metal_and_the_logger(tiny_granite, caplog):
    with colibri_py.load(tiny_granite, backend="prefer-metal") as model:
        on_metal = "on metal" in model.summary.lower()
    warned = {(record.name.split(".")[0], record.levelno) for record in caplog.records}
    assert on_metal or warned == {("colibri_py", logging.WARNING)}


@pytest.mark.parametrize("command", FLAGS)
def test_a_commands_flags(command):
    shown = set(re.findall(r"(?<![\w-])--?[a-z-]+", succeed(command, "--help").stdout))
    assert_has(shown, FLAGS[command])
    taken = {flag for p in main.commands[command].params for flag in p.opts + p.secondary_opts}
    assert_has(taken, FLAGS[command])


def test_python_dash_m_and_the_exit_statuses(tiny_granite, tmp_path):
    assert "colibri" in succeed("--version", apart=True).stdout
    assert colibri("convert", tiny_granite, tmp_path / "out").returncode == 0
    assert colibri("check", tmp_path / "out").returncode == 0
    next((tmp_path / "out").glob("*.safetensors")).unlink()
    assert colibri("check", tmp_path / "out").returncode == 1
    assert colibri("run", tmp_path / "out", "Hi").returncode == 1
    assert colibri("run", tiny_granite, "Hi", "--bits", 5).returncode == 2


def test_the_keys_of_run(tiny_granite):
    printed = as_json("run", tiny_granite, "Hi", "-n", 2)
    assert_has(printed, RESULT)
    assert_has(printed["stats"], STATS)


def test_the_keys_of_plan(tiny_granite, brief_measuring):
    printed = as_json("plan", tiny_granite, "--expert-cache", 0)
    assert_has(printed, "backend remark assumed_card from_config_alone")
    for section, keys in {
        "plan": """bits context chunk streamed_layers cache_slots trunk_bytes resident_trunk_bytes
            streamed_trunk_bytes trunk_buffer_bytes expert_bytes held_expert_bytes state_bytes
            scratch_bytes""",
        "host": "layers trunk_bytes held_expert_bytes cache_slots",
        "disk": "model_bytes download_bytes prepared_bytes",
        "measured": "memory_bytes_s bus_bytes_s host_memory_bytes_s drive",
        "estimate": """tok_s bound expert_hit_rate disk_bytes_per_token host_bytes_per_token
            memory_bytes_per_token""",
    }.items():
        assert_has(printed[section], keys)
    assert_has(printed["measured"]["drive"], "bytes_s unbuffered measured_on")


def test_the_keys_of_bench(tiny_granite, monkeypatch):
    monkeypatch.setattr("colibri_py.tools.speed_report.measure_limits", lambda _: Limits(1e9, 1e9))
    printed = as_json("bench", tiny_granite, "-p", 4, "-n", 2, "-r", 1, "--profile")
    assert_has(
        printed,
        """load_s ttft_s prefill_tok_s decode_tok_s expert_hit_rate prefetches_per_token
        prefetch_hits_per_token disk_bytes_per_token command_buffers_per_token waits_per_token
        kernel_launches_per_token bytes_to_device_per_token bytes_from_device_per_token
        gpu_busy_share held_bytes peak_rss_bytes peak_vram_bytes backend bits exact threads
        prompt_tokens tokens repeats depth""",
    )
    assert_has(printed["spread"]["ttft_s"], "min max")
    assert_has(printed["profile"], "memory_bytes_s multiply_adds_s")
    for phase in "prefill", "decode":
        assert_has(printed["profile"][phase][0], OPERATION_ROW)


def test_the_keys_of_bench_quality(tiny_granite, tmp_path):
    (text := tmp_path / "text").write_text(" ".join(map(str, range(400))))
    assert_has(
        as_json("bench", tiny_granite, "--quality", text, "--windows", 1),
        """kl kl_error same_top_token perplexity reference_perplexity windows scored_tokens backend
        bits exact held_bytes""",
    )


def test_the_keys_of_verify(tiny_granite):
    printed = as_json("verify", tiny_granite)
    assert_has(
        printed,
        """passed bits_equal first_divergence colibri python numpy os backend device reference exact
        note kernels kernels_launched model error""",
    )
    model = printed["model"]
    assert_has(model, "summary workload checks flipped_routes tokens same_tokens free_run")
    assert_has(model["workload"], "prompt_tokens decode_steps")
    assert_has(model["checks"][0], CHECK)
    assert_has(model["free_run"], "max_abs mae same_tokens check")


def test_the_commands_of_a_chat(tiny_k3, tmp_path):
    first, second, third = (tmp_path / name for name in "abc")
    lines = ["/help", "/think low", "Hi", f"/save {first}", "/reset", f"/save {second}"]
    lines += [f"/load {first}", f"/save {third}", "/exit", "/unknown"]
    done = succeed("chat", tiny_k3, "-n", 2, stdin="\n".join(lines))
    assert_has(set(re.findall(r"/\w+", done.stderr)), "/reset /think /save /load /help /exit")
    saved, emptied, loaded = (json.loads(path.read_text()) for path in (first, second, third))
    assert (saved["think"], len(saved["messages"]), emptied["messages"]) == ("low", 2, [])
    assert loaded == saved


def test_the_routes_and_their_key(tiny_granite):
    key, variables = {"x-api-key": "secret"}, os.environ | {"COLI_API_KEY": "secret"}
    with serving(tiny_granite, "--model-id", "a/b", env=variables) as server:
        http = server.http
        assert http.get("/health").json() == http.get("/").json() == {"status": "ok"}
        assert http.get("/v1/models").status_code == 401
        assert http.get("/v1/models", headers=key).json()["data"][0]["id"] == "a/b"
        assert_has(http.get("/v1/models/a/b", headers=key).json(), "id object created owned_by")

        def post(route, body):
            fields = {"max_tokens": 2, "temperature": 1, "top_p": 1, "top_k": 9, "min_p": 0}
            response = http.post(f"/v1/{route}", json=body | fields | {"seed": 0}, headers=key)
            return response.raise_for_status().json()

        for route, body, content in (
            ("chat/completions", ask("Hi"), "message"),
            ("completions", {"prompt": "Hi"}, "text"),
        ):
            reply = post(route, body)
            assert_has(reply, "id object created model")
            assert_has(reply["choices"][0], f"index finish_reason {content}")
            assert_has(reply["usage"], "prompt_tokens completion_tokens total_tokens")
            assert_has(reply["usage"]["prompt_tokens_details"], "cached_tokens")
        reply = post("messages", ask("Hi"))
        assert_has(reply, "id type role model content stop_reason stop_sequence")
        assert_has(reply["usage"], "input_tokens output_tokens cache_read_input_tokens")
        assert post("messages/count_tokens", ask("Hi"))["input_tokens"] > 0
        assert_has(
            set(
                re.findall(
                    r"# TYPE colibri_(\w+?)(?:_total)? ", http.get("/metrics", headers=key).text
                )
            ),
            """responses generations running waiting first_token_seconds prompt_tokens cached_tokens
            generated_tokens decode_seconds expert_hits expert_misses disk_bytes""",
        )


@pytest.mark.parametrize("name", FLAG_VARIABLES.split())
def test_a_variable_that_stands_for_a_flag_is_read(tiny_granite, name):
    refused = colibri("run", tiny_granite, "Hi", env={name: "nonsense"})
    assert refused.returncode == 2 and f"variable {name}" in refused.stderr


def test_the_variables_that_name_files(tiny_k3, tmp_path):
    width = json.loads((tiny_k3 / "config.json").read_text())["text_config"]["hidden_size"]
    files = {name: tmp_path / name for name in ("K3_VALIDATE_OUT", "K3_DEBUG_OUT", "K3_X0")}
    np.ones((2, width), np.float32).tofile(files["K3_X0"])
    variables = {name: str(path) for name, path in files.items()}
    variables |= {"K3_VALIDATE_LAYER": "1", "COLIBRI_CACHE_DIR": str(tmp_path / "cache")}

    def dump(ids, position):
        succeed(
            "run", tiny_k3, "--ids", ids, "-n", 1, env=variables | {"K3_VALIDATE_TOKEN": position}
        )
        return files["K3_VALIDATE_OUT"].read_text()

    assert dump("1 2", "1") == dump("3 4", "1") != dump("3 4", "0")  # the ids are not embedded
    assert files["K3_DEBUG_OUT"].stat().st_size
    assert list((tmp_path / "cache").rglob("*.safetensors"))


def test_the_build_options():
    root = Path(__file__).parents[1]
    text = "".join(
        path.read_text() for path in (root / "CMakeLists.txt", *root.glob("cmake/*.cmake"))
    )
    declared = set(re.findall(r"(?:option|set)\(COLIBRI_(\w+)", text))
    assert_has(declared, "CUDA CUDA_ARCHITECTURES METAL_STANDIN SANITIZE WERROR")
