"""A finished JSON number fits its schema, also where llguidance by itself would let it stray."""

import json
import math
import random
from decimal import Decimal

import pytest

from rollout import InvalidRequestError
from rollout.engine.grammar import Grammars

from ..byte_tokenizer import byte_tokenizer

TOKENIZER = byte_tokenizer()
GRAMMARS = Grammars(TOKENIZER, len(TOKENIZER))


def allows(kind, source, text):
    matcher, ids = GRAMMARS.matcher({kind: source}), TOKENIZER.encode(str(text))
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "inside", "outside"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.5", "0.25", "0.0000001"], ["0", "0.0", "-0", "0.6"]),
        ({"exclusiveMinimum": 1, "minimum": 0, "exclusiveMaximum": 1.5}, ["1.01"], ["1", "1.0", "1.5"]),
        ({"exclusiveMinimum": 0, "minimum": 2}, [2], [1]),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 0.5}, ["0.5"], ["0"]),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, ["-0.5", "-0.01"], ["-0", "0", "-0.0"]),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, ["-1.5", "-1.01"], ["-1", "-1.0"]),
        ({"allOf": [{"exclusiveMinimum": 0}, {"maximum": 0.5}]}, ["0.5"], ["0"]),
        ({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 3}, [1, 2], [0, 3]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [0, 9 * 10**18, -9 * 10**18], [2**63]),
        ({"type": "integer", "maximum": 10**18 - 1}, [10**17], [10**18]),
        ({"type": "integer", "exclusiveMinimum": -(10**18)}, [-(10**17)], [-(10**18)]),
        ({"minimum": -1.7e308, "maximum": 2**60}, ["-1.5", 10**18], [2**60 + 1]),
        ({"enum": [2**53, 10**18]}, [2**53, 10**18], [2**53 + 1]),
    ],
)
def test_bounds_hold(schema, inside, outside):
    source = json.dumps({"type": "number"} | schema)
    assert [text for text in inside + outside if allows("json", source, text)] == inside


def test_a_schema_is_mended_wherever_it_stands_and_nothing_else_is():
    share = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
    nested = json.dumps({"properties": {"const": share, "b": {"const": share}}})
    assert allows("json", nested, json.dumps({"const": 0.5, "b": share}))
    assert not allows("json", nested, '{"const": 0}')
    lark = f'// a " or %json [\nstart: "%json [" /"/ <end> %json {json.dumps(share)}'
    assert allows("grammar", lark, '%json ["<end>0.5') and not allows("grammar", lark, '%json ["<end>0')


@pytest.mark.parametrize(
    "schema", [{"const": 2**53 + 1}, {"enum": [1, {"id": 10**30}]}, {"minimum": 2**53 + 1}, {"const": -(2**63)}]
)
def test_a_number_that_would_be_rounded_is_refused(schema):
    with pytest.raises(InvalidRequestError, match=f"{next(iter(schema))}' has the number .* would round it"):
        GRAMMARS.check({"json": json.dumps(schema)})


def long_floats():
    """Some have many digits, some a large exponent, and some are whole."""
    draw = random.Random(0).uniform
    return [draw(-10, 10) * 10.0**exponent for exponent in (-30, -8, -1, 0, 8, 14) for _ in range(20)] + [
        float(int(draw(1e15, 9e15))) for _ in range(20)
    ]


def written_out(number):
    return format(Decimal(repr(number)), "f").removesuffix(".0")


@pytest.mark.parametrize(("key", "inward"), [("minimum", 1), ("exclusiveMinimum", 1), ("maximum", -1)])
def test_a_bound_of_many_digits_holds(key, inward):
    for bound in long_floats():
        outside = bound if key == "exclusiveMinimum" else math.nextafter(bound, -inward * math.inf)
        for spelling in (repr(bound), f"{bound:.25e}"):
            source = f'{{"type": "number", "{key}": {spelling}}}'
            assert not allows("json", source, written_out(outside)), source
            assert allows("json", source, written_out(bound + inward * abs(bound) * 1e-12)), source


def test_a_constant_of_many_digits_is_exact_or_refused():
    refused = 0
    for number in (numbers := long_floats()):
        try:
            assert allows("json", json.dumps({"const": number}), written_out(number))
        except InvalidRequestError as error:
            assert "would round it" in str(error)
            refused += 1
    assert refused < len(numbers) / 3
