"""Count the valid replies to 20 schemas, and time them against as many free tokens."""

import json
import sys
from typing import Any

import click
import jsonschema

import colibri_py
from benchmarks.workloads import GRANITE_ID

MOST_COST = 0.10
MAX_TOKENS = 400
Schema = dict[str, Any]

WORD: Schema = {"type": "string", "maxLength": 24}


def record(**properties: Schema) -> Schema:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def listing(items: Schema, least: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def formatted(name: str) -> Schema:
    return {"type": "string", "format": name}


def between(kind: str, least: float, most: float) -> Schema:
    return {"type": kind, "minimum": least, "maximum": most}


def or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


SCHEMAS: dict[str, Schema] = {
    "Name a city and its country.": record(city={"type": "string"}, country={"type": "string"}),
    "Invent a person.": record(name=WORD, age=between("integer", 18, 99)),
    "Rate the review 'I loved it'.": record(
        mood={"enum": ["good", "bad", "mixed"]}, confidence=between("number", 0, 1)
    ),
    "Is 17 a prime?": record(version={"const": 2}, is_prime={"type": "boolean"}),
    "List three fruits.": listing(WORD, 3, 3),
    "When did Apollo 11 land?": record(day=formatted("date"), at=formatted("date-time")),
    "Invent a contact.": record(email=formatted("email"), server=formatted("ipv4")),
    "Invent an order's id.": record(id=formatted("uuid")),
    "Invent a product code.": record(code={"type": "string", "pattern": r"^[A-Z]{3}-\d{4}$"}),
    "Split the name Ada Lovelace.": record(first=WORD, middle=or_null(WORD), last=WORD),
    "Give a line from (0, 1) to (4, 5).": {
        "$defs": {"Point": record(x=between("integer", -9, 9), y=between("integer", -9, 9))},
        **record(start={"$ref": "#/$defs/Point"}, end={"$ref": "#/$defs/Point"}),
    },
    "Give a linked list of just 1 and 2.": {
        "$defs": {
            "Node": record(value=between("integer", 1, 2), next=or_null({"$ref": "#/$defs/Node"}))
        },
        "$ref": "#/$defs/Node",
    },
    "Give a folder that holds one empty folder.": record(
        name=WORD, folders=listing({"$ref": "#"}, 0, 1)
    ),
    "Describe a circle of radius 3.": {
        "oneOf": [
            record(kind={"const": "circle"}, radius=between("integer", 1, 9)),
            record(kind={"const": "square"}, side=between("integer", 1, 9)),
        ]
    },
    "Give Oslo's name and latitude.": {
        "type": "array",
        "prefixItems": [WORD, between("integer", -90, 90)],
        "items": False,
        "minItems": 2,
    },
    "Price a pen in cents.": record(
        cents={"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0, "maximum": 500}
    ),
    "Count the legs of a cat and a hen.": {
        "type": "object",
        "additionalProperties": between("integer", 0, 8),
        "maxProperties": 2,
    },
    "Name a book.": {
        **record(title={"type": "string", "minLength": 3, "maxLength": 40}, author=WORD),
        "required": ["title"],
    },
    "Name a pet.": {
        "allOf": [
            {"type": "object", "properties": {"name": WORD}, "required": ["name"]},
            record(name={"minLength": 2}, toy={"type": ["string", "null"], "maxLength": 16}),
        ]
    },
    "Plan one or two chores.": record(
        chores=listing(record(what=WORD, rank={"enum": [1, 2, 3]}), 1, 2)
    ),
}


def as_format(schema: Schema) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def is_valid(text: str, schema: Schema) -> bool:
    validator = jsonschema.Draft202012Validator
    try:
        validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


@click.command(context_settings={"show_default": True})
@click.option("--model", "source", default=GRANITE_ID, help="A folder or a Hugging Face id.")
@click.option("--replies", default=100, help="They take the schemas in turn, each with a new seed.")
@click.option("--bits", default=4)
@click.option("--threads", type=int)
def main(source: str, replies: int, bits: int, threads: int | None) -> None:
    """Exits with 1 unless every reply is valid, at no more than 10% of the speed of decoding."""
    questions = list(SCHEMAS)
    valid = 0
    steps, seconds = [0, 0], [0.0, 0.0]  # enforced, and free
    with colibri_py.load(source, bits=bits, threads=threads) as model:
        for seed in range(replies):
            question = questions[seed % len(questions)]
            schema = SCHEMAS[question]
            sampling: dict[str, Any] = {"temperature": 0.7, "seed": seed}
            enforced = model.chat(
                [{"role": "user", "content": question}],
                response_format=as_format(schema),
                max_tokens=MAX_TOKENS,
                **sampling,
            )
            if enforced.finish_reason == "stop" and is_valid(enforced.text, schema):
                valid += 1
            else:
                click.echo(f"Not valid, for {question!r}: {enforced.text!r}")
            # The same prompt and length, so that both attend to as much. It may not stop early.
            free = model.generate(
                enforced.prompt_ids,
                max_tokens=len(enforced.ids),
                logit_bias={enforced.ids[-1]: -100},
                **sampling,
            )
            for side, result in enumerate((enforced, free)):
                steps[side] += len(result.ids) - 1
                seconds[side] += result.stats.decode_s
    with_schema, without = (count / spent for count, spent in zip(steps, seconds, strict=True))
    cost = 1 - with_schema / without
    click.echo("| Valid | Tokens | Enforced, tok/s | Free, tok/s | Cost |\n|---|---|---|---|---|")
    speeds = f"{with_schema:.1f} | {without:.1f} | {cost:.1%}"
    click.echo(f"| {valid} of {replies} | {steps[0]:,} | {speeds} |")
    sys.exit(1 if valid < replies or cost > MOST_COST else 0)


if __name__ == "__main__":
    main()
