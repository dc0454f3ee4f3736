"""`colibri bench --quality`: what the settings cost against the unquantized model."""

from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from colibri_py.engine import Engine, load_engine
from colibri_py.errors import InputError
from colibri_py.options import Settings
from colibri_py.text import load_tokenizer
from colibri_py.tools.display import Display
from colibri_py.tools.quality import WINDOW, Reference, predictions, text_windows
from colibri_py.weights.cache import cache_folder
from colibri_py.weights.config import Config
from colibri_py.weights.sources.container import CONFIG_KEY


def quality_report(
    model: Path, settings: Settings, text: Path, most_windows: int, display: Display
) -> dict[str, Any]:
    """One model is in memory at a time. The context must hold a `WINDOW`."""
    settings = replace(settings, ctx=settings.ctx or WINDOW)
    windows = _windows(model, text, most_windows)
    if Config.read(model).quantized_types:
        display.note(
            "The reference is this quantized model in exact arithmetic. To see what its "
            "quantization costs, compare the perplexity with that of the original."
        )
    folder = cache_folder(settings.cache_dir)  # the system's temporary folder may be in RAM
    if folder.resolve().is_relative_to(model.resolve()):
        raise InputError(f"{folder} is inside the model's folder: give another --cache-dir")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        unquantized = replace(settings, bits=16, exact=True, cache_bits=None)
        with (
            closing(_load(model, unquantized, display)) as engine,
            display.stage("Reference") as progress,
        ):
            predicted = predictions(engine, windows, progress)
            reference = cleanup.enter_context(Reference(predicted, folder))
        with (
            closing(_load(model, settings, display)) as engine,
            display.stage("Scoring") as progress,
        ):
            return {
                "backend": engine.backend_name,
                "bits": engine.bits,
                "quantized_types": engine.plan.quantized_types,
                "cache_bits": engine.plan.cache_bits,
                "exact": settings.exact,
                "held_bytes": engine.held_bytes,
                "windows": len(windows),
                **asdict(reference.judge(predictions(engine, windows, progress))),
            }


def _windows(model: Path, text: Path, most: int) -> list[list[int]]:
    if Config.read(model).has(CONFIG_KEY):
        raise InputError(f"{model} is converted, but --quality needs the original weights")
    tokenizer = load_tokenizer(model)
    if tokenizer is None:
        raise InputError(f"--quality needs a tokenizer, and {model} has none")
    return text_windows(text, tokenizer, most)


def _load(model: Path, settings: Settings, display: Display) -> Engine:
    with display.stage("Loading") as progress:
        engine = load_engine(model, settings, progress)
    display.note(engine.summary)
    return engine
