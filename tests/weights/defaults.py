"""Models on the default settings, and the harm that their files may come to."""

import os
import shutil

import colibri_py
from colibri_py.options import Settings
from colibri_py.tools.convert import Conversion
from tests.engine.running import prompt

IDS = prompt(40)  # enough to reach nearly every expert
STREAMED = {"expert_cache": 0}


def answer(model):
    return model.logits(IDS).tobytes()


def fresh_answer(folder, **settings):
    with colibri_py.load(folder, **settings) as model:
        return answer(model)


def converted(model, out, **settings):
    Conversion(model, Settings(**settings)).write(out, lambda done: None)
    return out


def shards(folder):
    return sorted(folder.rglob("*.safetensors"))


def flip(path, place, mask=1):
    """Change one byte in place, and put the mtime back, as `rsync --inplace` may."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ mask]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace(path, source):
    """Give the name to another file, as a download does."""
    shutil.copy(source, path.with_name("incoming")).replace(path)
