"""Compiles Metal text into a module for the emulator, with the compiler that CXX names."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TRANSLATOR = HERE.parents[2] / "cmake" / "translate_metal.py"
FLAGS = [
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-plt",
    "-fno-strict-aliasing",  # kernels read one buffer as several types
    "-fno-math-errno",
    "-ffp-contract=off",  # a product is fused with a sum only where the source says fma
    "-mf16c",
    "-mfma",
]


def compiler(sanitize: str) -> list[str]:
    """The start of a command line. All that shares a process must be built with the same."""
    command = shlex.split(os.environ.get("CXX", "c++"))
    if sanitize:
        return [*command, "-O1", "-g1", f"-fsanitize={sanitize}", "-fno-sanitize-recover=all"]
    return [*command, "-O2"]


def compile_library(source: Path, output: Path, emulator: Path, sanitize: str = "") -> None:
    emulator = emulator.resolve()
    with tempfile.TemporaryDirectory() as folder:
        translated = Path(folder) / "kernels.cpp"
        subprocess.run([sys.executable, TRANSLATOR, "host", source, translated], check=True)
        flags = [*FLAGS, f"-I{HERE}", f"-Wl,-rpath,{emulator.parent}"]
        subprocess.run(
            [*compiler(sanitize), *flags, translated, emulator, "-o", output], check=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--emulator", type=Path, required=True, help="its shared library")
    parser.add_argument("--sanitize", default="", help="such as address,undefined")
    options = parser.parse_args()
    try:
        compile_library(options.source, options.output, options.emulator, options.sanitize)
    except (subprocess.CalledProcessError, OSError) as error:
        sys.exit(f"cannot compile {options.source} for the emulator: {error}")


if __name__ == "__main__":
    main()
