"""A translation for each architecture, by its `general.architecture`."""

from importlib import import_module

from colibri_py.errors import CheckpointError
from colibri_py.weights.sources.gguf.keys import Keys
from colibri_py.weights.sources.gguf.tensors import GgufTensors
from colibri_py.weights.sources.gguf.translation import Translation

# Each one's file in this package, and its class. Only the one that is used gets imported.
TRANSLATIONS = {
    "gemma4": "gemma4.Gemma4",
    "glm-dsa": "glm.Glm",
    "gpt-oss": "gpt_oss.GptOss",
    "granite": "llama.Granite",
    "granitemoe": "llama.GraniteMoe",
    "kimi-k3": "kimi.KimiK3",
    "kimi-k31": "kimi.KimiK31",
    "kimi-linear": "kimi.KimiLinear",
    "llama": "llama.Llama",
    "olmoe": "olmoe.Olmoe",
    "qwen3": "qwen3.Qwen3",
    "qwen35": "qwen3_5.Dense",
    "qwen35moe": "qwen3_5.Moe",
    "qwen3moe": "qwen3.Qwen3Moe",
}
# llama.cpp's converter puts towers into a file of their own, and MTP layers among the others.
_OLLAMA_TENSORS = "v.", "a.", "mm.", "mtp."
_OLLAMA_ARCHITECTURES = "gptoss", "glm4moelite"


def translate(tensors: GgufTensors) -> Translation:
    path, architecture = tensors.path, tensors.header.metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise CheckpointError(f"{path} is not a model: it has no general.architecture")
    signs = [f"tensor {name}" for name in tensors if _is_ollamas(name)]
    if architecture in _OLLAMA_ARCHITECTURES:
        signs = [f"the architecture {architecture}"]
    if signs:
        raise CheckpointError(
            f"{path} is one of Ollama's own exports, since it has {signs[0]}, and colibri cannot "
            "be sure of their layout: use a GGUF file that llama.cpp converted"
        )
    if "prism.hadamard.version" in tensors.header.metadata:
        raise CheckpointError(
            f"{path} has prism.hadamard.version: rotated weights are not supported"
        )
    if architecture not in TRANSLATIONS:
        raise CheckpointError(
            f"{path}: unknown architecture {architecture[:100]!r}; "
            f"of GGUF's, colibri runs {', '.join(TRANSLATIONS)}"
        )
    module, name = TRANSLATIONS[architecture].split(".")
    family: type[Translation] = getattr(import_module(f"{__package__}.{module}"), name)
    return family(Keys(tensors.header, architecture), tensors)


def _is_ollamas(tensor: str) -> bool:
    """llama.cpp calls the last of these ssm_dt.bias."""
    return tensor.startswith(_OLLAMA_TENSORS) or tensor.endswith(".ssm_dt")
