"""Run llama.cpp's own converter on tiny checkpoints, in a process that has its `gguf` package.

Arguments: llama.cpp's source folder, and a JSON object from each checkpoint to its options.
"""

import importlib
import json
import sys
from pathlib import Path


def main(source, checkpoints):
    sys.path[:0] = [f"{source}/gguf-py", source]
    gguf, conversion = map(importlib.import_module, ("gguf", "conversion"))
    for name, options in json.loads(checkpoints).items():
        folder = Path(name)
        (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
        converter = conversion.get_model_class(architecture)
        converter.set_vocab = lambda self: None  # It knows only the released vocabularies.
        path = folder.with_suffix(".gguf")
        converter(folder, gguf.LlamaFileType.ALL_F32, path, eager=True, **options).write()


if __name__ == "__main__":
    main(*sys.argv[1:])
