"""Checks and compiles the Metal source on standard input, and prints the module's path.

Modules are kept in the user's cache folder, under a hash of everything that went into them.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
CHECKER = ROOT / "tests/gpu/checker"
EMULATOR = ROOT / "tests/gpu/emulator"
VECTOR_TYPES = ROOT / "csrc/gpu/cuda/msl_types.h"  # the emulator shares them with CUDA


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base).absolute() / "colibri" / "metal-standin"


def tool_files() -> list[Path]:
    files = [*CHECKER.rglob("*"), *EMULATOR.rglob("*"), *ROOT.glob("cmake/*.py"), VECTOR_TYPES]
    return sorted(file for file in files if file.is_file() and file.suffix != ".pyc")


def fingerprint(source: bytes, emulator: Path, sanitize: str) -> str:
    digest = hashlib.sha256()
    tools = [file.read_bytes() for file in (*tool_files(), emulator)]
    for part in (source, sanitize.encode(), *tools):
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:32]


def run_tool(script: Path, *arguments: str | Path) -> None:
    # Standard output is kept for the path.
    result = subprocess.run([sys.executable, "-B", script, *arguments], stdout=sys.stderr)
    if result.returncode != 0:
        sys.exit(1)


def build(source: bytes, module: Path, emulator: Path, sanitize: str) -> None:
    module.parent.mkdir(parents=True, exist_ok=True)
    # Built beside its place and then renamed, so that no process loads half a module.
    with tempfile.TemporaryDirectory(dir=module.parent) as folder:
        text = Path(folder) / "library.metal"
        built = Path(folder) / module.name
        text.write_bytes(source)
        run_tool(CHECKER / "check_msl.py", text)
        options = ["--sanitize", sanitize] if sanitize else []
        run_tool(EMULATOR / "compile_library.py", text, built, "--emulator", emulator, *options)
        built.replace(module)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulator", type=Path, required=True, help="the library to link with")
    parser.add_argument("--sanitize", required=True, help="such as address,undefined; may be empty")
    options = parser.parse_args()
    source = sys.stdin.buffer.read()
    try:
        module = cache_folder() / f"{fingerprint(source, options.emulator, options.sanitize)}.so"
        if not module.exists():
            build(source, module, options.emulator, options.sanitize)
    except OSError as error:
        sys.exit(f"the stand-in cannot keep its compiled kernels: {error}")
    sys.stdout.buffer.write(os.fsencode(module))


if __name__ == "__main__":
    main()
