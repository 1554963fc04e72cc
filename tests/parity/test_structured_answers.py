"""SmolLM2's sampled answers under JSON schemas, as `jsonschema` judges them."""

import json

import jsonschema
import pytest
from models import SMOLLM

from infiniops_jax.llama import LLM, SamplingParams

pytestmark = [pytest.mark.large, pytest.mark.providers("cpu", "cuda")]

SAMPLES = 25


def record(**properties):
    fixed = {"type": "object", "additionalProperties": False}
    return fixed | {"properties": properties, "required": list(properties)}


def text(most, **more):
    return {"type": "string", "maxLength": most, **more}


def number(least, most, kind="integer", **more):
    return {"type": kind, "minimum": least, "maximum": most, **more}


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


# Each has a longest answer. Under a recursive schema, so small a model can nest until its context is full.
SCHEMAS = {
    "a person": record(name=text(16, minLength=2), age=number(0, 120), is_student={"type": "boolean"}),
    "some colours": array({"enum": ["red", "grün", "青", 'the "blue" one', None]}, 1, 4),
    "a point on a map": record(
        latitude=number(-90, 90, "number", multipleOf=0.25), height=number(-400, 9000, multipleOf=50)
    ),
    "a booking": record(
        day={"type": "string", "format": "date"},
        code={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
        server={"type": "string", "format": "ipv4"},
    ),
    "a shape": {
        "oneOf": [
            record(kind={"const": "circle"}, radius=number(1, 99)),
            record(kind={"const": "box"}, sides=array(number(1, 9), 2, 3)),
        ]
    },
    "a journey": record(
        start={"$ref": "#/$defs/place"}, end={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/place"}]}
    )
    | {"$defs": {"place": record(town=text(10), hour=number(0, 23))}},
    "a quotation in French, and its year": {
        "type": "array",
        "prefixItems": [
            text(30),
            {"type": ["integer", "null"], "exclusiveMinimum": 0, "exclusiveMaximum": 3000},
        ],
        "items": False,
        "minItems": 2,
    },
    "a pet": record(pet=record(name=text(10), legs=number(0, 8)), toys=array(text(8), 0, 2))
    | {"required": ["pet"]},
}


def test_200_sampled_answers_parse_and_validate(implementation):
    dtype = "float32" if implementation == "cpu" else "bfloat16"
    llm = LLM(SMOLLM, dtype=dtype, implementation=implementation, max_num_seqs=32, max_model_len=512)
    chats = [[{"role": "user", "content": f"Make up {thing}. Answer in JSON."}] for thing in SCHEMAS]
    sampled = {"temperature": 1.0, "n": SAMPLES}
    params = [SamplingParams(json_schema=each, seed=i, **sampled) for i, each in enumerate(SCHEMAS.values())]
    results = llm.chat(chats, sampling_params=params)

    assert [result.finish_reason for result in results] == ["stop"] * 200
    for index, (thing, schema) in enumerate(SCHEMAS.items()):
        texts = [result.text for result in results[index * SAMPLES :][:SAMPLES]]
        print(f"{thing}: {len(set(texts))} different answers, such as {texts[0]}")
        for each in texts:
            jsonschema.validate(json.loads(each), schema, format_checker=jsonschema.FormatChecker())
    assert len({result.text for result in results}) > 100
