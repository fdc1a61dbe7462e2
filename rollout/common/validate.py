"""Checks of single values, whose messages name the value and the rule."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

Error = type[Exception]
MOST_SECONDS = 1e6
_TYPO_SIMILARITY = 0.82
"""A name that is less like ours than this most likely means something else."""


def _plain(value: Any) -> Any:
    """The number inside a NumPy scalar or a one-element tensor."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def integer(error: Error, name: str, value: Any, low: int, high: int = 2**31 - 1) -> int:
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise error(f"{name} must be an integer from {low} to {high}, but is {value!r}")
    return int(value)


def real(error: Error, name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    value = _plain(value)
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not low <= number <= high or (above and number == low):
        rule = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise error(f"{name} must be a number {rule}, but is {value!r}")
    return number


def seconds(error: Error, name: str, value: Any) -> float:
    return real(error, name, value, 0, MOST_SECONDS, above=True)


def seed(error: Error, value: Any) -> int | None:
    """-1 stands for none, as in vLLM."""
    number = -1 if value is None else integer(error, "seed", value, -(2**63), 2**64 - 1)
    return None if number == -1 else number


def boolean(error: Error, name: str, value: Any) -> bool:
    if not isinstance(value := _plain(value), bool):
        raise error(f"{name} must be True or False, but is {value!r}")
    return value


def text(error: Error, name: str, value: str) -> None:
    try:
        value.encode()
    except UnicodeEncodeError as cause:
        raise error(f"{name} is not valid Unicode: {cause}") from None


def known(
    error: Error, kind: str, names: Iterable[Any], choices: Collection[str], hints: Mapping[str, str] | None = None
) -> None:
    """`hints` says what to do in place of names that other libraries have."""
    for name in names:
        if not isinstance(name, str) or name not in choices:
            near = difflib.get_close_matches(str(name), choices, n=1, cutoff=_TYPO_SIMILARITY)
            guess = f"did you mean {near[0]!r}?" if near else f"known are {', '.join(choices)}"
            raise error(f"unknown {kind} {name!r}; {(hints or {}).get(str(name), guess)}")
