"""Samplers by the names and flags of the command line."""

from dataclasses import replace
from typing import Any

from scalegnn.errors import OptionError
from scalegnn.options import DEFAULT_FANOUT, SamplerOptions, changed, default_fanout, fields
from scalegnn.sampling.cluster import Cluster, RandomNodes
from scalegnn.sampling.full import Full
from scalegnn.sampling.neighbor import Labor, Neighbor, Shadow
from scalegnn.sampling.protocol import Sampler
from scalegnn.sampling.saint import Saint

_CLASSES: dict[str, Any] = {
    "neighbor": Neighbor,
    "labor": Labor,
    "shadow": Shadow,
    "cluster": Cluster,
    "saint": Saint,
    "random-nodes": RandomNodes,
    "full": Full,
}
# Flags that would be unclear under their arguments' short names.
_ARGUMENTS = {"saint_mode": "mode", "saint_budget": "budget", "saint_steps": "steps"}


def name_of(sampler: object) -> str:
    return next((name for name, kind in _CLASSES.items() if type(sampler) is kind), "loader")


def flags_of(sampler: Any) -> dict[str, Any] | None:
    """The options that build `sampler`; None if none do."""
    flags = {argument: name for name, argument in _ARGUMENTS.items()}
    if name_of(sampler) not in _CLASSES or "shuffle" in (given := changed(sampler)):
        return None
    if given.get("fanout") == DEFAULT_FANOUT and type(sampler) is not Shadow:
        del given["fanout"]
    name = {} if type(sampler) is Neighbor else {"sampler": name_of(sampler)}
    return name | {flags.get(argument, argument): value for argument, value in given.items()}


def build_sampler(options: SamplerOptions, depth: int) -> Sampler:
    kind = _CLASSES[chosen := options.sampler or "neighbor"]
    takes = {field.name for field in fields(kind)}
    given = {name: value for name, value in vars(options).items() if value is not None and value is not False}
    given.pop("sampler", None)
    for name in given:
        if _ARGUMENTS.get(name, name) not in takes:
            flags = ["--" + other.replace("_", "-") for other in vars(options) if _ARGUMENTS.get(other, other) in takes]
            raise OptionError(
                f"The {chosen} sampler does not take --{name.replace('_', '-')}. "
                f"Its flags are: {', '.join(flags) or 'none'}."
            )
    return for_depth(kind(**{_ARGUMENTS.get(name, name): value for name, value in given.items()}), depth)


def for_depth(sampler: Sampler, depth: int) -> Sampler:
    """With a fan-out for each layer, if it takes some and was given none."""
    if isinstance(sampler, Neighbor | Labor | Shadow) and not sampler.fanout:
        return replace(sampler, fanout=default_fanout(depth))
    return sampler
