"""A template cannot leave its sandbox, run for ever or fill the memory."""

import pytest

from colibri_py.errors import CheckpointError
from colibri_py.text import load_tokenizer
from colibri_py.text.chat.control_marks import ControlMarks
from colibri_py.text.chat.templates import sandbox as template_sandbox
from colibri_py.text.chat.templates.template import Template

LARGE = "{% set s = 'a' * 100000 %}"


def doubling(step, start="'a'"):
    return (
        f"{{% set n = namespace(v={start}) %}}{{% for i in range(64) %}}{step}{{% endfor %}}"
        "{{ n.v }}"
    )


@pytest.fixture(scope="module")
def render(tiny_granite):
    marks = ControlMarks(load_tokenizer(tiny_granite))
    path = tiny_granite / "chat_template.jinja"
    return lambda source: Template(source, path, marks).render({})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ ('' | attr('__class__')).mro() }}", "unsafe"),
        ("{{ '{0.__class__.__name__}'.format('') }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ " + "(" * 5000 + " }}", "not valid"),
        ("{{ " + "9" * 5000 + " }}", "not valid"),
        ("a" * 200_001, "200,000 characters"),
        ("{{ 9 ** (9 ** 99) }}", "integer of more"),
        (doubling("{% set n.v = n.v * n.v %}", "3"), "integer of more"),
        ("{{ 'a' * 10 ** 12 }}", "value of more"),
        ("{{ 10 ** 12 * [0] }}", "value of more"),
        (doubling("{% set n.v = n.v + n.v %}"), "value of more"),
        (doubling("{% set n.v = n.v ~ n.v %}"), "value of more"),
        (doubling("{% set n.v = [n.v, n.v] %}", "'a' * 10000"), "value of more"),
        (LARGE + "{{ s.replace('a', s) }}", "value of more"),
        (LARGE + "{{ s | replace('', s) }}", "value of more"),
        (LARGE + "{{ s.join(s) }}", "value of more"),
        (LARGE + "{{ [s] | map('join', s) | list }}", "value of more"),
        (LARGE + "{{ ('{0}' * 100000).format(s) }}", "value of more"),
        (LARGE + "{% for i in s %}{{ s }}{% endfor %}", "value of more"),
        (LARGE + "{% set t %}{% for i in s %}{{ s }}{% endfor %}{% endset %}", "bytes of values"),
        ("{{ '%999999999999s' % 1 }}", "width"),
        ("{{ '%*s' | format(10 ** 12, 1) }}", "width"),
        ("{{ '{0:{1}}'.format(1, 10 ** 12) }}", "width"),
        ("{{ 'a' | indent(10 ** 12) }}", "width"),
        ("{{ [1] | tojson(indent=10 ** 12) }}", "width"),
        ("{{ 'a'.ljust(10 ** 12) }}", "unsafe"),
        ("{{ 'a' | center(999999999999) }}", "No filter named"),
    ],
    ids=lambda value: value[-40:],
)
def test_refusal(render, source, cause):
    with pytest.raises(CheckpointError, match=rf"chat_template\.jinja.*{cause}"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        LARGE + "{% for i in s %}{% for j in s %}{% endfor %}{% endfor %}",
        LARGE + "{% for i in s %}{% for j in s if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_never_ends(render, monkeypatch, source):
    monkeypatch.setattr(template_sandbox, "_MOST_CPU_S", 0.02)
    with pytest.raises(CheckpointError, match="runs for more than"):
        render(source)


def test_what_is_checked_still_works(render):
    source = (
        "{% for a, b in [(1, 2)] if a %}{{ '%03d%%' % a }}{{ '{{\"b\": {:>2}}}'.format(b) }}"
        "{% endfor %}{{ '-'.join('ab' | map('upper')) ~ 'x\ny' | indent(2) }}{{ 'abc'[1:] * 2 }}"
    )
    assert render(source) == '001%{"b":  2}A-Bx\n  ybcbc'
