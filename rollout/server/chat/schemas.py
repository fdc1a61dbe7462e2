"""Reads the types of a function's arguments, for the formats that write every value as text."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

Schema = dict[str, Any]

TYPES = ("integer", "number", "boolean", "null", "object", "array", "string")
"""In the order in which a text is tried, so 1 is a number before it is true."""
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_TYPE_OF = dict(zip((int, float, bool, type(None), dict, list, str), TYPES, strict=True))
_NOT_RULES = {"title", "description", "default", "examples", "discriminator", "$defs", "definitions"}
_MAX_DEPTH, _MAX_ALTERNATIVES = 16, 1024
"""References can form a loop, or multiply."""


def resolved(schema: Schema) -> Schema:
    """The schema that its root stands for. With more than one, it is left as it is."""
    first, *others = islice(_alternatives(schema, schema), 2)
    return schema if others else first


def properties_of(schema: Schema) -> dict[str, list[Schema]]:
    """For each argument, schemas with one `type` each, of which its value must fit one."""
    properties = resolved(schema).get("properties")
    return {
        name: [typed for option in islice(_alternatives(part, schema), _MAX_ALTERNATIVES) for typed in _by_type(option)]
        for name, part in (properties.items() if isinstance(properties, dict) else ())
    }


def _alternatives(part: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """What cannot be taken apart keeps its key of `COMBINERS`."""
    if not isinstance(part, dict):
        yield {} if part is True else {"enum": []}
        return
    key = next(filter(part.__contains__, COMBINERS), "")
    inner = [_target(part[key], root)] if key == "$ref" else part[key] if key else None
    if not (isinstance(inner, list) and inner) or (key == "allOf" and len(inner) > 1) or depth == _MAX_DEPTH:
        yield part
        return
    rest = {name: value for name, value in part.items() if name != key and name not in _NOT_RULES}
    for each in inner:
        for option in _alternatives(each, root, depth + 1):
            clashes = any(option.get(name, value) != value for name, value in rest.items())
            yield rest | option | ({"allOf": [rest, option]} if clashes else {})


def _target(reference: Any, root: Schema) -> Any:
    """None, unless it points into the schema itself."""
    start, *steps = str(reference).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def _by_type(option: Schema) -> list[Schema]:
    """Without a type, its listed values give the types. Without those either, a string fits."""
    choices = [option["const"]] if "const" in option else option.get("enum")
    declared = option.get("type", list(TYPES) if isinstance(choices, list) else "string")
    kinds = declared if isinstance(declared, list) else [declared]
    if not isinstance(choices, list):
        rules = {name: value for name, value in option.items() if name != "enum"}
        return [rules | {"type": kind} for kind in TYPES if kind in kinds]
    allowed = [kind for kind in TYPES if kind in kinds or (kind == "integer" and "number" in kinds)]
    listed = {kind: [choice for choice in choices if _TYPE_OF.get(type(choice)) == kind] for kind in allowed}
    return [option | {"type": kind, "enum": values} for kind, values in listed.items() if values]
