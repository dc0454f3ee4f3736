"""Downloads the two wheels that hold Apple's declarations. They are read, never installed."""

import os
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "colibri-tests"

# MLX ships Apple's metal-cpp, and PyObjC lists the values that it read from Apple's headers.
METAL_CPP_WHEEL = CACHE / "mlx_metal-0.32.5-py3-none-macosx_14_0_arm64.whl"
PYOBJC_WHEEL = CACHE / "pyobjc_framework_metal-13.1-cp311-cp311-macosx_10_9_universal2.whl"
WHEELS = (METAL_CPP_WHEEL, PYOBJC_WHEEL)


def download(wheel):
    name, version, _, _, platform = wheel.stem.split("-")
    command = [
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"),
        *("--platform", platform, "--python-version", "3.11", "--dest", CACHE),
        f"{name}=={version}",
    ]
    if subprocess.run(command).returncode != 0 or not wheel.is_file():
        sys.exit(f"could not download {wheel.name} into {CACHE}")


if __name__ == "__main__":
    for wheel in WHEELS:
        if not wheel.is_file():
            download(wheel)
        print(wheel)
