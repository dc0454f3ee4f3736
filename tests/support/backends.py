"""The backends that the operation tests run on. A new backend needs only an entry here."""

from functools import partial

from colibri_py import ops

# Each maker takes `exact` and returns a Backend.
BACKEND_MAKERS = {
    f"cpu-{name}": partial(ops.cpu_backend, threads=2, instruction_set=name)
    for name in ops.instruction_sets()
}


def canonical_backend():
    """The plainest backend, whose bits all others must give in exact arithmetic."""
    return ops.cpu_backend(exact=True, threads=1, instruction_set="portable")
