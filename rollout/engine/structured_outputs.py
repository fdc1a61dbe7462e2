"""The forms that `structured_outputs` takes, and the one form that `SamplingParams` stores."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ..common import validate
from ..errors import InvalidRequestError

KINDS = ("json", "regex", "choice", "grammar")
MAX_GRAMMAR_LENGTH = 1 << 18

_HINTS = {
    "disable_any_whitespace": 'put "x-guidance": {"whitespace_flexible": false} in the schema',
    "whitespace_pattern": 'put "x-guidance": {"whitespace_pattern": ...} in the schema',
    "disable_additional_properties": 'put "additionalProperties": false in the schema',
    "structural_tag": "it is not supported; a Lark grammar can mix free text with %json",
}
"""For the other fields of vLLM's `StructuredOutputsParams`."""
_NAMES = (*KINDS, "json_object")


def check_structured_outputs(given: Any) -> dict[str, Any] | None:
    """A dict with one entry: a tuple of strings for `choice`, and a string for the other kinds."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        if isinstance(given, type) or not any(hasattr(given, name) for name in KINDS):
            raise InvalidRequestError(
                f"structured_outputs must be a mapping such as {{'json': schema}}, but is {given!r:.60}"
            )
        attributes = {name: getattr(given, name, None) for name in (*_NAMES, *_HINTS)}
        given = {name: value for name, value in attributes.items() if not callable(value)}  # pydantic has .json()
    fields = {name: value for name, value in given.items() if value is not None and value is not False}
    validate.known(InvalidRequestError, "key of structured_outputs", fields, _NAMES, _HINTS)
    if len(fields) != 1:
        raise InvalidRequestError(f"structured_outputs needs exactly one of {', '.join(KINDS)}, but has {list(fields)}")
    ((kind, value),) = fields.items()
    name = f"structured_outputs[{kind!r}]"
    if kind == "json_object":
        validate.boolean(InvalidRequestError, name, value)
        return {"json": '{"type": "object"}'}
    if kind == "choice":
        return {kind: _check_choices(name, value)}
    return {kind: _check_schema(name, value) if kind == "json" else _check_text(name, value)}


def _check_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise InvalidRequestError(f"{name} must be a string, but is {text!r:.60}")
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise InvalidRequestError(f"{name} has {len(text)} characters, and the limit is {MAX_GRAMMAR_LENGTH}")
    validate.text(InvalidRequestError, name, text)
    return str(text)


def _check_choices(name: str, given: Any) -> tuple[str, ...]:
    if not isinstance(given, Iterable) or isinstance(given, str | bytes) or not (choices := list(given)):
        raise InvalidRequestError(f"{name} must be a list of at least one string, but is {given!r:.60}")
    checked = tuple(_check_text(f"an entry of {name}", choice) for choice in choices)
    _check_text(name, "|".join(checked))
    return checked


def _check_schema(name: str, schema: Any) -> str:
    try:
        text = _check_text(name, schema if isinstance(schema, str) else _dump(name, schema))
        parsed = json.loads(text)
    except InvalidRequestError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict | bool):
        raise InvalidRequestError(f"{name} must be a JSON schema, as a dict or as text, but is {schema!r:.60}")
    return text


def _dump(name: str, schema: Any) -> str:
    """It stops at the limit, since a small dict that holds one part in many places can be huge as text."""
    parts, length = [], 0
    for part in json.JSONEncoder(ensure_ascii=False, allow_nan=False).iterencode(schema):
        parts.append(part)
        if (length := length + len(part)) > MAX_GRAMMAR_LENGTH:
            raise InvalidRequestError(f"{name} has more than the limit of {MAX_GRAMMAR_LENGTH} characters")
    return "".join(parts)
