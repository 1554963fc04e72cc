import json
import re

import pytest

from infiniops_jax.llama import SamplingParams
from support.results import count_steps

jsonschema, _ = pytest.importorskip("jsonschema"), pytest.importorskip("llguidance")

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "émeu", None]}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
ENDLESS = {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}
MANY_OPTIONAL = {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(600)}}
REGEX = r"(é|[a-c]{2})-[0-9]+"


@pytest.mark.parametrize("pool", [{}, {"kv_cache_tokens": 192}], ids=["roomy", "preempting"])
def test_answers_match_their_grammars_beside_a_free_one(llm_with, pool):
    llm, sampled = llm_with(**pool), {"temperature": 1.5, "seed": 0, "n": 6}
    free = SamplingParams(max_new_tokens=12)
    params = [free, SamplingParams(json_schema=SCHEMA, **sampled), SamplingParams(regex=REGEX, **sampled)]
    unconstrained, *results = llm.generate(["Hi"] * 3, sampling_params=params)
    assert bool(llm.stats().preemptions) == bool(pool)
    assert {result.finish_reason for result in results} == {"stop"}
    assert len({result.text for result in results}) > 9
    for result in results[:6]:
        jsonschema.validate(json.loads(result.text), SCHEMA)
    assert all(re.fullmatch(REGEX, result.text) for result in results[6:])
    assert unconstrained.token_ids == llm.generate("Hi", sampling_params=free)[0].token_ids


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (
            {"json_schema": {"type": "array", "uniqueItems": True}},
            "`json_schema` cannot be used: .*uniqueItems",
        ),
        ({"json_schema": {"$ref": "other.json"}}, "`json_schema` cannot be used"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "'x-guidance' is not supported"),
        ({"json_schema": {"items": {"enum": [10**18 + 1]}}}, "'enum' has an integer past 2"),
        ({"json_schema": {"minimum": 2**53 + 1}}, "'minimum' has an integer past 2"),
        ({"json_schema": {"const": "\ud800"}}, "`json_schema` cannot be used"),
        ({"json_schema": {"$ref": "#"}}, "nothing matches it"),
        # These two fail only after their first token.
        ({"json_schema": ENDLESS}, "`json_schema` cannot be used: .*Too many items"),
        ({"json_schema": MANY_OPTIONAL}, "`json_schema` cannot be used: .*max is 2000"),
        # Larger ones of these kinds take minutes.
        ({"json_schema": {"patternProperties": {f"^{i}x": {} for i in range(65)}}}, "the limit is 64"),
        ({"json_schema": {"prefixItems": [{"multipleOf": 60_001}, {"multipleOf": 600.02}]}}, "'multipleOf'"),
        ({"json_schema": "{"}, "`json_schema` is not JSON"),
        ({"regex": "("}, "`regex` cannot be used: .*unclosed group"),
        ({"regex": "a", "ignore_eos": True}, "`ignore_eos` cannot go with"),
    ],
)
def test_a_grammar_that_cannot_be_kept_is_refused_before_any_work(llm, monkeypatch, options, text):
    steps = count_steps(llm, monkeypatch)
    with pytest.raises(ValueError, match=text):
        llm.generate("Hi", **options)
    assert not steps


def test_a_stop_token_comes_only_where_the_answer_is_complete(llm):
    (stop,) = llm.tokenizer.encode("x", add_special_tokens=False)
    (result,) = llm.generate("Hi", regex="[a-z]{3,9}", stop_token_ids=[stop], logit_bias={stop: 99})
    assert (len(result.text), result.token_ids[-1], result.finish_reason) == (3, stop, "stop")
