"""The trained SmolLM2 as mlx-lm quantizes it, against the values that MLX says its codes have."""

import json
import shutil

import pytest

from colibri_py.hub.locate import locate
from tests.engine.running import assert_same_bits, load, prefill_then_decode, prompt
from tests.support.random_tensors import write_json

pytestmark = pytest.mark.real_model


@pytest.mark.parametrize("options", [{"quant_predicate": "mixed_3_6"}, {"q_mode": "mxfp4"}])
def test_the_logits_are_those_of_the_dequantized_weights(tmp_path, options):
    mx = pytest.importorskip("mlx.core")
    mlx_lm = pytest.importorskip("mlx_lm")
    release, mlx = locate("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "mlx"
    sizes = {} if "q_mode" in options else {"q_group_size": 64, "q_bits": 4}
    mlx_lm.convert(str(release), str(mlx), quantize=True, **sizes, **options)

    config = json.loads((mlx / "config.json").read_text())
    record, _ = config.pop("quantization"), config.pop("quantization_config")
    tensors = mx.load(str(mlx / "model.safetensors"))
    modules = [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]
    assert "model.embed_tokens" in modules
    for module in modules:
        own = record.get(module, record)
        planes = [tensors.pop(f"{module}.scales")]
        if f"{module}.biases" in tensors:  # MLX would round each value to the type of its scale.
            planes = [p.astype(mx.float32) for p in (*planes, tensors.pop(f"{module}.biases"))]
        scheme = {key: own[key] for key in ("group_size", "bits", "mode") if key in own}
        tensors[f"{module}.weight"] = mx.dequantize(tensors[f"{module}.weight"], *planes, **scheme)
    twin = shutil.copytree(mlx, tmp_path / "twin", ignore=shutil.ignore_patterns("model*"))
    write_json(twin / "config.json", config)
    mx.save_safetensors(str(twin / "model.safetensors"), tensors)

    ids = prompt(12)
    expected = prefill_then_decode(load(twin), ids)
    assert_same_bits(prefill_then_decode(load(mlx, bits=None), ids), expected)
