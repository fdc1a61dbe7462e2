"""Rewrites the numbers in a JSON schema that llguidance would get wrong, or refuses them.

It reads every number as a double, not always the nearest one, and its integers have 64 bits. It also lets an excluded
whole bound through if the other bound is less than 1 away, as 0 in the range from 0 to 0.5.
"""

import contextlib
import json
import math
import re
from decimal import Decimal
from typing import Any, NoReturn

from ..errors import InvalidRequestError

_EXACT_UP_TO = 2**53
_LARGEST = math.nextafter(2**63, 0)
_DIGITS = 15
"""llguidance may misread the last digit of a longer number, unless it is written as an integer."""
_NEXT_TO_ZERO = 1e-30
_BOUNDS = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))
"""Each with the sign that makes it a lower bound."""
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_LARK_PART = re.compile(r'%json\s*|"(?:\\.|[^"\\])*"?|(?://|#).*|/(?:\\.|[^/\\])*/?|<[^<>\s]+>')
"""The start of a schema, or what may only look as if it held one: a string, a comment, a regex or a token's name."""


def mend_schemas(lark: str) -> str:
    """The grammar with each `%json` schema mended."""
    parts, copied, at = [], 0, 0
    while found := _LARK_PART.search(lark, at):
        at = found.end()
        if found[0].startswith("%json"):
            try:
                schema, at = json.JSONDecoder(parse_float=_parse_float).raw_decode(lark, at)
            except (ValueError, RecursionError):  # llguidance says what is wrong
                break
            with contextlib.suppress(RecursionError):  # it refuses far less depth than this
                parts += [lark[copied : found.end()], json.dumps(_mend(schema))]
                copied = at
    return "".join([*parts, lark[copied:]])


def _parse_float(text: str) -> float:
    """A whole number is safest when it is written as an integer."""
    return int(number) if (number := float(text)).is_integer() and abs(number) <= _LARGEST else number


def _mend(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_mend, schema))
    if not isinstance(schema, dict):
        return schema
    mended = dict(schema)
    for key, value in schema.items():
        if key in ("const", "enum"):
            _require_exact(key, value)
        elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            mended[key] = {name: _mend(part) for name, part in value.items()}
        elif key not in ("default", "examples"):
            mended[key] = _mend(value)
    for inclusive, exclusive, sign in _BOUNDS:
        _mend_bound(mended, inclusive, exclusive, sign)
    return mended


def _mend_bound(schema: dict[str, Any], inclusive: str, exclusive: str, sign: int) -> None:
    """Replace a troublesome bound with an inclusive one just inside it."""
    is_draft_4 = schema.get(exclusive) is True
    keys = {inclusive: is_draft_4, exclusive: True}
    bounds = [(sign * schema[key], excluded, key) for key, excluded in keys.items() if _is_number(schema.get(key))]
    if not bounds:
        return
    bound, excluded, key = max(bounds)
    if bound <= -_EXACT_UP_TO:
        inside = float(max(bound, -_LARGEST))
        while (least := min(_readings(inside))) < bound or (excluded and least == bound):
            inside = math.nextafter(inside, 0)
        inside = int(inside)
    elif bound >= _EXACT_UP_TO and (excluded or not _is_exact(bound)):
        _refuse(key, schema[key])
    elif excluded and 0 <= bound < 10 ** (_DIGITS - 1) and bound % 1 == 0:
        places = _DIGITS - len(str(int(bound)))
        inside = round(bound + 10**-places, places) if bound else _NEXT_TO_ZERO
    elif _is_misread(inside := bound):
        while _is_misread(inside):
            inside = math.nextafter(inside, math.inf)
        inside = _parse_float(repr(inside))
    else:
        return
    schema.pop(exclusive, None)
    schema[inclusive] = sign * inside


def _require_exact(key: str, value: Any) -> None:
    if isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            _require_exact(key, part)
    elif _is_number(value) and not _is_exact(value):
        _refuse(key, value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_exact(number: float) -> bool:
    if abs(number) <= _EXACT_UP_TO:
        return not _is_misread(number)
    return abs(number) <= _LARGEST and _readings(float(number)) == {number}


def _is_misread(number: float) -> bool:
    """llguidance rounds a fraction's digits to a double, and then divides that by a rounded power of ten."""
    if number % 1 == 0 or math.isnan(number):
        return False
    _, digits, exponent = Decimal(repr(number)).as_tuple()
    read, places = float("".join(map(str, digits))), -int(exponent)
    if Decimal(number).as_tuple().exponent == -places - 1:  # halfway between two spellings, so it may take the other
        return True
    if places > 308:
        read, places = read / 1e308, places - 308
    return read / float(10**places) != abs(number)


def _readings(whole: float) -> set[int]:
    """llguidance writes a large double out either in full, or as its shortest digits followed by zeros."""
    return {int(whole), int(Decimal(repr(whole)))}


def _refuse(key: str, number: float) -> NoReturn:
    raise InvalidRequestError(
        f"a schema's {key!r} has the number {number!r:.60}, and llguidance would round it, since it is too large or "
        "has too many digits; write such numbers as strings, or use a regex"
    )
