"""Which backend is tested, and against which."""

from dataclasses import dataclass

from colibri_py import _native
from colibri_py.errors import DeviceError
from colibri_py.options import PREFER_METAL, Settings
from colibri_py.runtime.backend import Backend, cpu_backend, gpu_backend


@dataclass(frozen=True)
class Sides:
    """Makes each side's backend anew, so that nothing of one run stays for the next.

    Attributes:
        name: The backend under test.
        note: Why it is the CPU, where a GPU was looked for.
    """

    name: str
    threads: int | None = None
    note: str | None = None

    def tested(self, *, exact: bool) -> Backend:
        if self.name == "cpu":
            return cpu_backend(exact=exact, threads=self.threads)
        return gpu_backend(self.name, exact=exact)

    def reference(self) -> Backend:
        """All instruction sets have the same exact bits, so a GPU is held to the quickest."""
        instruction_set = "portable" if self.name == "cpu" else None
        return cpu_backend(exact=True, threads=self.threads, instruction_set=instruction_set)


def choose_sides(settings: Settings) -> Sides:
    """With "auto" there is no self-check, as a GPU that fails it is the one to look into."""
    if settings.backend == PREFER_METAL:
        return Sides("metal", settings.threads)
    if settings.backend != "auto":
        return Sides(settings.backend, settings.threads)
    reasons = []
    for name in _native.built_gpu_backends():
        if name == "metal" and _native.metal_is_emulated():
            reasons.append("Metal is emulated in this build, and needs --backend metal")
            continue
        try:
            gpu_backend(name, exact=True)
        except DeviceError as error:
            if name == "metal":  # every Mac has a GPU, so this is the finding
                raise
            reasons.append(str(error))
        else:
            return Sides(name, settings.threads)
    reason = "; ".join(reasons) or "this build has no GPU backend"
    note = f"no GPU to verify ({reason}): comparing the CPU's best kernels with its portable ones"
    return Sides("cpu", settings.threads, note)
