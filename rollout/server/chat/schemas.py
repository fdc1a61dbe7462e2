"""Reads the types of a function's arguments, for the formats that write every value as text."""

from typing import Any


def properties_of(schema: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each with its own type, or with an `anyOf` whose options have theirs. pydantic puts these behind a `$ref`."""

    def resolve(part: Any) -> dict[str, Any]:
        if not isinstance(part, dict):
            return {}
        section, _, name = str(part.get("$ref")).removeprefix("#/").partition("/")
        found = schema[section].get(name) if isinstance(schema.get(section), dict) else None
        return dict(found if isinstance(found, dict) else part)

    properties = {name: resolve(part) for name, part in schema.get("properties", {}).items()}
    for wanted in properties.values():
        if isinstance(options := wanted.pop("anyOf", None) or wanted.pop("oneOf", None), list):
            wanted["anyOf"] = list(map(resolve, options))
    return properties
