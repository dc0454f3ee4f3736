"""A file of random experts, so that a synthetic model can stream from a real drive."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from colibri_py.errors import InputError
from colibri_py.weights.experts import ExpertParts
from colibri_py.weights.loading import Progress
from colibri_py.weights.matrices import Part
from colibri_py.weights.sources.synthetic.shapes import Synthetic
from colibri_py.weights.sources.synthetic.source import RandomExperts, RandomSource

_MOST_BYTES = 4 * 10**9  # more than a drive keeps in its own memory, and written in seconds


@contextmanager
def with_expert_file(
    model: Synthetic, folder: Path, progress: Progress | None = None
) -> Iterator[Synthetic]:
    """The model with its experts in a file under `folder`, which is removed afterwards."""
    with ExitStack() as cleanup:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            scratch = cleanup.enter_context(TemporaryDirectory(prefix="bench-", dir=folder))
            path = Path(scratch) / "experts"
            _write_experts(model, path, progress)
        except OSError as error:
            raise InputError(f"cannot write a scratch file in {folder}: {error.strerror}") from None
        yield replace(model, expert_file=path)


def _write_experts(model: Synthetic, path: Path, progress: Progress | None) -> None:
    hidden, latent = model.expert_shape

    def parts(expert: int) -> ExpertParts:
        return ExpertParts(
            gate=Part(f"{expert}.w1", hidden, latent),
            down=Part(f"{expert}.w2", latent, hidden),
            up=Part(f"{expert}.w3", hidden, latent),
        )

    experts = RandomExperts(RandomSource(model), (model.layers - 1) * model.experts, parts)
    count = min(experts.count, _MOST_BYTES // experts.record_size)
    size, free = count * experts.record_size, shutil.disk_usage(path.parent).free
    if size > free:
        raise InputError(
            f"the scratch file needs {size / 1e6:,.0f} MB, but {path.parent.parent} has only "
            f"{free / 1e6:,.0f} MB free; choose another folder with --cache-dir"
        )
    with path.open("wb") as file:
        for expert in range(count):
            file.write(experts.record(expert).data)
            if progress is not None:
                progress((expert + 1) / count)
        file.flush()
        os.fsync(file.fileno())  # or the writing would go on while the reads are timed
