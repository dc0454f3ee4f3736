"""Using a model's folder through the command line, in this process."""

import json

from click.testing import CliRunner

from colibri_py.cli import main

QUICK = ("--backend", "cpu", "--bits", 32, "--threads", 1, "--ctx", 512, "--temp", 0, "-n", 3)


def invoke(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)


def outcome(printed):
    result = json.loads(printed)
    return result["stats"]["prompt_tokens"], result["ids"]


def answer(model, *options, prompt="Hé", stdin=None):
    result = invoke("run", model, prompt, *QUICK, "--json", *options, stdin=stdin)
    assert result.exit_code == 0, result.output
    return outcome(result.stdout)


def refusal(model):
    result = invoke("run", model, "Hi", *QUICK)
    assert result.exit_code == 1, result.output
    return result.stderr


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
