import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_py.errors import InputError
from colibri_py.text import StopStrings


def test_only_a_possible_start_is_held_back():
    stops = StopStrings(["END"])
    assert [stops.push(text) for text in ("an E", "N", "T E")] == ["an ", "", "ENT "]
    assert (stops.finish(), stops.matched) == ("E", None)


def read_letter_by_letter(text, stops):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            longest = max(found, key=len)
            return text[: end - len(longest)], longest
    return text, None


@given(
    pieces=st.lists(st.text("abc", max_size=5)),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_the_result_does_not_depend_on_the_pieces(pieces, stops):
    stream = StopStrings(stops)
    shown = "".join(map(stream.push, pieces)) + stream.finish()
    assert (shown, stream.matched) == read_letter_by_letter("".join(pieces), stops)


def test_an_empty_stop_string_is_refused():
    with pytest.raises(InputError, match="non-empty"):
        StopStrings([""])
