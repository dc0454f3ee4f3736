"""Loading and running an engine as the model-level tests do."""

from collections import defaultdict

import numpy as np

from colibri_py import engine as engines
from colibri_py.options import Settings
from colibri_py.runtime.backend import cpu_backend
from colibri_py.runtime.hook import Hook

# Relative L2 for a float32 path. Rounding gives about 1e-6, a mistake in a formula 1e-1.
FLOAT32_BOUND = 1e-4


class Driven:
    """An engine with one sequence. A single id goes in as a reply's would, and more as a prompt."""

    def __init__(self, engine):
        self.engine = engine
        self.reset()

    def __getattr__(self, name):
        return getattr(self.engine, name)

    @property
    def position(self):
        return self.cursor.sequence.computed

    def reset(self):
        self.cursor = engines.Cursor(self.engine)

    def forward(self, ids, **options):
        if len(ids) == 1 and not options.get("progress"):
            return self.cursor.decode(ids[0])
        return self.cursor.prefill(list(ids), **options)


def load_engine(*arguments, **options):
    return Driven(engines.load_engine(*arguments, **options))


def fixed_bytes(needs, context):
    """Of a footprint: the trunk, the state of a whole context, and a decode step's scratch."""
    return needs.trunk_bytes + needs.state.bytes_for(context) + needs.scratch_bytes(1)


def load(folder, *, bits=32, exact=True, threads=1, ctx=512, instruction_set=None, **settings):
    backend = cpu_backend(exact=exact, threads=threads, instruction_set=instruction_set)
    settings = Settings(bits=bits, exact=exact, threads=threads, ctx=ctx, **settings)
    return load_engine(folder, settings, backend=backend)


def prompt(length):
    """Ids that every generated model has."""
    return np.random.default_rng(length).integers(0, 300, length).tolist()


def prefill_then_decode(engine, ids, decoded=4):
    """The logits after each id, of which the last `decoded` go in one at a time."""
    rows = [engine.forward(ids[:-decoded], all_logits=True)]
    rows += [engine.forward([token]) for token in ids[-decoded:]]
    return np.concatenate(rows)


class Tracer(Hook):
    """Keeps every named tensor of the runs, but for the routers' logits and the embedding."""

    def __init__(self):
        self.seen = defaultdict(list)

    def tensor(self, g, name, tensor):
        if not name.endswith(("router", "embedding")):
            backend, dtype = g.backend, np.int32 if name.endswith("_ids") else np.float32
            g.pause(lambda x: self.seen[name].append(backend.read(x, dtype)), tensor)
        return tensor


def trace(engine, ids):
    """Each layer's tensors by name, and "logits"."""
    engine.record_with(tracer := Tracer())
    logits = engine.forward(ids, all_logits=True)
    engine.record_with(None)
    return {name: np.concatenate(parts) for name, parts in tracer.seen.items()} | {"logits": logits}


def greedy(engine, ids, count):
    """The tokens that follow `ids`, and the logits that chose each."""
    tokens, rows = [], []
    for _ in range(count):
        rows.append(engine.forward(tokens[-1:] or ids)[0])
        tokens.append(int(rows[-1].argmax()))
    return tokens, np.array(rows)


def assert_close(actual, expected, name="logits", bound=FLOAT32_BOUND):
    assert actual.shape == expected.shape, name
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() <= bound, f"{name}, row {errors.argmax()}"


def assert_golden_prompt(engine, case, expected):
    """The logits over one of the golden data's prompts, and its greedy continuation."""
    name, ids, greedy_ids = case["name"], case["ids"], case["greedy_ids"]
    assert_close(engine.forward(ids, all_logits=True), expected[f"{name}.logits"])

    engine.reset()
    tokens, logits = greedy(engine, ids, len(greedy_ids))
    assert tokens == greedy_ids
    assert_close(logits, expected[f"{name}.greedy_logits"])


def assert_traces_agree(actual, expected):
    assert actual.keys() == expected.keys()
    actual, expected = _routing_by_id(actual), _routing_by_id(expected)
    for name, values in expected.items():
        if name.endswith("expert_ids"):
            np.testing.assert_array_equal(actual[name], values, name)
        else:
            assert_close(actual[name], values, name)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def _routing_by_id(trace):
    """The order of a row's experts is not part of a model's definition."""
    ordered = dict(trace)
    for name, ids in trace.items():
        if name.endswith("expert_ids"):
            for key in name, name.replace("_ids", "_weights"):
                ordered[key] = np.take_along_axis(trace[key], ids.argsort(), axis=-1)
    return ordered
