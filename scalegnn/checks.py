"""Checks and parsers of the values that users give, and dataclasses whose fields go through them."""

import dataclasses
import difflib
import math
import numbers
import re
from collections.abc import Iterable
from typing import Any

from scalegnn.errors import OptionError


def option(default: Any, kind: type, text: str, **limits: object) -> Any:
    """A field with its help text. `kind` is its type as a flag.

    Limits: `choices`; `least`, and `below` or `most`; `parse`, which checks a value and returns its normal form;
    `flag=False` for an option that only Python has.
    """
    return dataclasses.field(default=default, metadata={"kind": kind, "help": text, **limits})


def unknown(what: str, name: object, known: Iterable[str]) -> OptionError:
    known = list(known)
    close = difflib.get_close_matches(str(name), known, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
    return OptionError(f"Unknown {what} {name!r}. {advice}")


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise OptionError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def parse_fanout(value: str | Iterable[int]) -> tuple[int, ...]:
    try:
        hops = [int(part) for part in value.split(",")] if isinstance(value, str) else list(value)
    except (TypeError, ValueError):
        hops = []
    if not hops or not all(isinstance(k, numbers.Integral) and (0 < int(k) < 2**62 or k == -1) for k in hops):
        raise OptionError(
            f"Fan-outs are one positive whole number a layer, or -1 for all, as in 15,10,5. Got {value!r}."
        )
    return tuple(int(k) for k in hops)


def parse_bytes(value: object) -> int:
    """4GiB, 4G and 4096MiB are the same; 4GB is decimal; a bare number counts bytes."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*(?:([kmgt])(ib?|b)?|b)?", str(value).strip().lower())
    if not match or float(match[1]) == 0:
        raise OptionError(f"Cannot read {value!r} as an amount of memory. Write it as 4GiB or 500MB.")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)


def spell_bytes(count: int) -> str:
    """What a user would type, such as 8GiB or 500MB. `parse_bytes` reads it back as exactly `count`."""
    units = {"TiB": 2**40, "TB": 10**12, "GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10}
    return next((f"{count // size}{unit}" for unit, size in units.items() if count % size == 0), str(count))


def parse_class_weights(value: str | Iterable[float]) -> str | tuple[float, ...]:
    if isinstance(value, str) and value == "balanced":
        return value
    try:
        weights = tuple(float(w) for w in (value.split(",") if isinstance(value, str) else value))
    except (TypeError, ValueError):
        weights = ()
    if not any(weights) or not all(0 <= w < math.inf for w in weights):
        raise OptionError(f"class_weights is 'balanced' or one weight of 0 or more a class, not {value!r}.")
    return weights


def parse_ratio(value: str | float) -> float:
    try:
        ratio = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        ratio = math.nan
    if not 0 < ratio <= 1:
        raise OptionError(
            f"The ratio is the share of the nodes to keep, above 0 and at most 1, such as 0.1. Got {value!r}."
        )
    return ratio


def parse_device(value: object) -> str:
    if not re.fullmatch(r"auto|cpu|mps(:0)?|cuda(:(0|[1-9]\d?))?", str(value)):
        raise OptionError(f"Cannot train on device {str(value)!r}. Use auto, cpu, cuda, cuda:N or mps.")
    return str(value)


def _checked(field: dataclasses.Field[object], value: object) -> object:
    name, rules = field.name, field.metadata
    if value is None and field.default is None:
        return None
    if "parse" in rules:
        return rules["parse"](value)
    if "choices" in rules and value not in rules["choices"]:
        raise unknown(name, value, rules["choices"])
    if rules["kind"] is bool and value not in (True, False):
        raise OptionError(f"{name} is True or False, not {value!r}.")
    if rules["kind"] is int:
        return whole_number(name, value, rules["least"])
    if rules["kind"] is float:
        least, below, most = rules["least"], rules.get("below", math.inf), rules.get("most", math.inf)
        if not isinstance(value, numbers.Real) or not least <= value < below or float(value) > most:
            limit = f" and below {below}" if below < math.inf else f" and at most {most}" if most < math.inf else ""
            raise OptionError(f"{name} must be a number of at least {least}{limit}, not {value!r}.")
        return float(value)
    return value


@dataclasses.dataclass(frozen=True)
class Checked:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))
