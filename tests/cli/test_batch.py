"""`run --batch` and `run --schema`."""

import fcntl
import json
import shutil

import pytest

from colibri_py.api import Model
from colibri_py.cli.batch.answers import Answers
from tests.cli.command import EXACT, as_json, assert_fails, colibri, succeed

GREEDY = (*EXACT, "--temp", 0, "-n", 4)
QUESTIONS = [{"id": number, "prompt": f"Question {number}"} for number in range(4)]
SCHEMA = {"enum": ["oui", "où"]}


class Batch:
    def __init__(self, model, folder):
        self.model = model
        self.requests = folder / "questions.jsonl"
        self.output = folder / "questions.answers.jsonl"
        self.write(QUESTIONS)

    def write(self, lines, encoding="utf-8"):
        texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        self.requests.write_text("\r\n".join(texts), encoding)

    def run(self, *options):
        return colibri("run", self.model, "--batch", self.requests, *GREEDY, *options)

    def answers(self):
        answers = map(json.loads, self.output.read_bytes().splitlines())
        return sorted(answers, key=lambda answer: answer["line"])


@pytest.fixture
def batch(tiny_granite, tmp_path):
    return Batch(tiny_granite, tmp_path)


def forbid_loading(monkeypatch):
    monkeypatch.setattr("colibri_py.api.load_model", lambda *_, **__: pytest.fail("it loaded"))


def test_each_shape_gets_the_answer_of_a_single_run(batch):
    messages = [{"role": "user", "content": "Hi"}]
    chat = {"model": "any", "messages": messages, "max_completion_tokens": 2}
    lines = [
        {"id": "a", "prompt": "Hi", "metadata": {"gold": 1}},
        "",
        {"messages": messages, "temperature": 1, "seed": 5},
        {"custom_id": "b", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"url": "/v1/completions", "body": {"prompt": "Hi"}},
        {"prompt": [5, 6]},
    ]
    batch.write(lines, "utf-16")
    assert batch.run("--system", "Be brief.").returncode == 0
    answers = batch.answers()
    assert [answer["line"] for answer in answers] == [1, 3, 4, 5, 6]
    assert [answers[0]["id"], answers[0]["metadata"], answers[2]["custom_id"]] == [
        "a",
        {"gold": 1},
        "b",
    ]
    hi = "Hi", "--system", "Be brief."
    singles = hi, (*hi, "--temp", 1, "--seed", 5), (*hi, "-n", 2), ("Hi", "--raw"), ("--ids", "5 6")
    for answer, single in zip(answers, singles, strict=True):
        alone = as_json("run", batch.model, *GREEDY, *single)
        assert (answer["ids"], answer["text"]) == (alone["ids"], alone["text"])
        assert answer["stats"]["prompt_tokens"] == len(alone["prompt_ids"])


def test_logprobs_and_biases_have_openais_spelling(batch):
    body = {"prompt": "Hi", "logit_bias": {"70": 100}, "logprobs": True, "top_logprobs": 2}
    batch.write([{"body": body}])
    answer = json.loads(batch.run("--output", "-").stdout)
    assert answer["ids"] == [70] * 4
    assert [len(token["top"]) for token in answer["logprobs"]] == [2] * 4
    assert not batch.output.exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": ', "not valid JSON"),
        ("[]", "a JSON object"),
        ({"id": 1}, "either prompt or messages"),
        ({"prompt": "a", "temprature": 1}, "no field 'temprature'"),
        ({"prompt": "a", "top_p": 2}, "top_p must be"),
        ({"prompt": "a", "think": "hard"}, "think must be"),
        ({"prompt": [1], "tools": []}, "tools is for a chat"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0]"),
        ({"url": "/v1/embeddings", "body": {}}, "url must be"),
    ],
)
def test_a_malformed_line_is_named_before_loading(batch, monkeypatch, line, cause):
    forbid_loading(monkeypatch)
    batch.write([*QUESTIONS, line])
    process = batch.run()
    assert_fails(process, cause)
    assert "questions.jsonl, line 5: " in process.stderr
    assert not batch.output.exists()


def test_a_failed_request_does_not_stop_the_rest(batch, monkeypatch):
    batch.write([{"prompt": "word " * 500}, *QUESTIONS])
    assert_fails(batch.run("--ctx", 256), "1 of 5 requests failed")
    failed, *rest = batch.answers()
    assert "more than the context" in failed["error"]
    assert [bool(answer["ids"]) for answer in rest] == [True] * 4
    forbid_loading(monkeypatch)
    assert_fails(batch.run("--ctx", 256), "1 of 5 requests failed")


def test_ctrl_c_loses_no_answer(batch, monkeypatch):
    write = Answers.write

    def write_two(answers, *arguments):
        if answers.answered == 2:
            raise KeyboardInterrupt
        write(answers, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Answers, "write", write_two)
        assert batch.run().returncode == 130
    kept = batch.output.read_bytes()
    assert "resuming: 2 of 4" in batch.run().stderr
    assert batch.output.read_bytes().startswith(kept)
    assert [answer["id"] for answer in batch.answers()] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("whole", "cut", "zeros"), [(0, 5, 0), (2, 5, 0), (2, 60, 0), (2, -1, 0), (2, 0, 99)]
)
def test_a_kill_in_mid_line_is_mended(batch, whole, cut, zeros):
    batch.run()
    ids = [answer["ids"] for answer in batch.answers()]
    lines = batch.output.read_bytes().splitlines(keepends=True)
    kept = b"".join(lines[:whole])
    batch.output.write_bytes(kept + lines[whole][:cut] + bytes(zeros))
    assert batch.run().returncode == 0
    assert batch.output.read_bytes().startswith(kept)
    assert [answer["ids"] for answer in batch.answers()] == ids


def test_a_change_is_noticed_but_more_requests_are_welcome(batch):
    batch.run()
    before = batch.output.read_bytes()
    assert_fails(batch.run("--seed", 1), "have changed")
    for changed in QUESTIONS[:3], QUESTIONS[::-1], [*QUESTIONS[:3], {"id": 3, "prompt": "Other"}]:
        batch.write(changed)
        assert_fails(batch.run(), "have changed")
    assert batch.output.read_bytes() == before
    batch.write([*QUESTIONS, {"prompt": "More"}])
    assert "resuming: 4 of 5" in batch.run().stderr
    assert len(batch.answers()) == 5


def test_no_other_file_is_written(batch, tmp_path, monkeypatch):
    forbid_loading(monkeypatch)
    for content in b"notes", b'{"line": 1}\n', bytes(50), batch.requests.read_bytes():
        batch.output.write_bytes(content)
        assert_fails(batch.run(), "does not hold a batch's answers")
        assert batch.output.read_bytes() == content
    with batch.output.open("wb") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert_fails(batch.run(), "another process")
    batch.model = shutil.copytree(batch.model, tmp_path / "model")
    (tmp_path / "link").symlink_to(batch.model / "answers")
    for output in batch.model / "answers", tmp_path / "link":
        assert_fails(batch.run("--output", output), "inside the model's folder")
    assert not (batch.model / "answers").exists()


def test_requests_are_taken_as_there_is_room_for_them(batch, monkeypatch):
    batch.write([{"prompt": [5], "max_tokens": 1}] * 100)
    stream, waiting = Model.stream, []

    def counted(*arguments, **options):
        waiting.append(len(waiting) - len(batch.answers()))
        return stream(*arguments, **options)

    monkeypatch.setattr(Model, "stream", counted)
    assert batch.run().returncode == 0
    assert len(waiting) == 100
    assert 1 < max(waiting) <= 33


@pytest.mark.parametrize(("encoding", "mode"), [("utf-8-sig", "--chat"), ("utf-16", "--raw")])
def test_a_schema_is_enforced(batch, tmp_path, encoding, mode):
    file = tmp_path / "schema.json"
    file.write_text(json.dumps(SCHEMA, ensure_ascii=False), encoding)
    options = "--schema", file, mode, "-n", 40
    assert json.loads(succeed("run", batch.model, "Hi", *GREEDY, *options).stdout) in SCHEMA["enum"]
    assert batch.run(*options).returncode == 0
    assert all(json.loads(answer["text"]) in SCHEMA["enum"] for answer in batch.answers())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        (b'{\n"type": }', "line 2, column 9"),
        (b"[]", "a JSON object"),
        (b'{"type": "array", "uniqueItems": true}', "uniqueItems"),
        (b'{"title": "\xe9"}', "not UTF-8"),
        ("{}".encode("utf-16-le"), "byte order mark"),
    ],
)
def test_a_bad_schema_file_is_refused_first(tmp_path, content, cause):
    if content:
        (tmp_path / "schema.json").write_bytes(content)
    assert_fails(colibri("run", "./no-model", "Hi", "--schema", tmp_path / "schema.json"), cause)


@pytest.mark.parametrize("is_whole_format", [False, True])
def test_a_schema_file_may_have_openais_wrapper(tiny_granite, tmp_path, is_whole_format):
    content = {"name": "answer", "strict": True, "schema": SCHEMA}
    if is_whole_format:
        content = {"type": "json_schema", "json_schema": content}
    (path := tmp_path / "schema.json").write_text(json.dumps(content))
    result = as_json("run", tiny_granite, "Hi", *EXACT, "-n", 20, "--schema", path)
    assert json.loads(result["text"]) in SCHEMA["enum"]


def test_a_format_is_compiled_before_loading(batch, monkeypatch):
    forbid_loading(monkeypatch)
    batch.write(
        [*QUESTIONS, {"prompt": "Hi", "response_format": {"type": "regex", "pattern": "("}}]
    )
    assert_fails(batch.run(), "line 5: response_format cannot be enforced")


def test_a_removed_request_costs_no_answer(batch):
    batch.run()
    batch.write(QUESTIONS[1:])
    assert_fails(failure := batch.run(), "any line that was removed")
    assert "delete" not in failure.stderr
