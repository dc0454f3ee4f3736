from contextlib import closing

import numpy as np
import pytest

from colibri_py.options import Settings
from colibri_py.tools.quality import WINDOW, Prediction, Reference, predictions, text_windows
from tests.engine.running import load_engine


def predicted(*rows):
    """Each row is probabilities, and token 0 follows. Logits have an arbitrary offset."""
    return [Prediction(np.log(np.array(row, np.float32)) + 3, 0) for row in rows]


def test_the_figures_follow_their_definitions():
    with Reference(predicted([0.8, 0.2], [0.2, 0.8])) as reference:
        quality = reference.judge(predicted([0.4, 0.6], [0.2, 0.8]))
    assert quality.kl == pytest.approx((0.8 * np.log(2) - 0.2 * np.log(3)) / 2)
    assert quality.perplexity == pytest.approx((0.4 * 0.2) ** -0.5)
    assert quality.reference_perplexity == pytest.approx(2.5)
    assert (quality.scored_tokens, quality.same_top_token) == (2, 0.5)


def test_each_window_starts_afresh_and_its_second_half_is_scored(tiny_granite):
    ids = list(range(10, 20))
    with closing(load_engine(tiny_granite, Settings(backend="cpu", exact=True))) as engine:
        expected = engine.forward(ids, all_logits=True)[5:9]
        logits, next_ids = zip(*predictions(engine, [ids, ids]), strict=True)
    np.testing.assert_array_equal(logits, [*expected, *expected])
    assert next_ids == (16, 17, 18, 19) * 2


class CountingTokenizer:
    def encode_prompt(self, text):
        return [0]

    def encode(self, text, allow_control):
        return list(range(1, 1 + len(text)))


def test_windows_are_whole_and_open_as_a_prompt_does(tmp_path):
    path = tmp_path / "text"
    path.write_text("x" * (3 * WINDOW - 2), "utf-8-sig")  # the mark would complete a third
    windows = text_windows(path, CountingTokenizer(), most=9)
    assert windows == [list(range(WINDOW)), [0, *range(WINDOW + 1, 2 * WINDOW)]]
