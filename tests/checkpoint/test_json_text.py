import json

import pytest

from infiniops_jax.checkpoint.json_text import parse_json


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a": ', "}")])
def test_the_limit_on_nesting(opening, closing):
    def nested(depth):
        return f"{opening * depth}1{closing * depth}"

    assert json.dumps(parse_json(nested(100))) == nested(100)
    for depth in (101, 10**5):
        with pytest.raises(ValueError, match="nested at most 100 deep"):
            parse_json(nested(depth))


def test_brackets_in_a_string_are_text():
    assert parse_json(f'["{"[" * 500}"]'.encode("utf-8-sig")) == ["[" * 500]


def test_a_syntax_error_keeps_its_line():
    with pytest.raises(json.JSONDecodeError, match="line 2"):
        parse_json("[1,\n?]")
