"""Samplers by the names and flags of the command line. `options.SAMPLERS` registers them."""

from dataclasses import fields
from pkgutil import resolve_name

from scalegnn.errors import OptionError
from scalegnn.options import DEFAULT_FANOUT, SAMPLERS, SamplerOptions, changed, flag
from scalegnn.sampling.protocol import Sampler

_DEFAULT = "neighbor"


def name_of(sampler: object) -> str:
    """Any other object is taken for a loader."""
    return next((name for name, place in SAMPLERS.items() if type(sampler) is resolve_name(place)), "loader")


def flags_of(sampler: Sampler) -> dict[str, object] | None:
    """The options that build `sampler`; None if none do."""
    if (name := name_of(sampler)) not in SAMPLERS:
        return None
    flags = {sampler.flag_names.get(field, field): value for field, value in changed(sampler).items()}
    if not flags.keys() <= vars(SamplerOptions()).keys():
        return None
    if flags.get("fanout") == DEFAULT_FANOUT and not getattr(type(sampler), "fanout", ()):
        del flags["fanout"]
    return flags if name == _DEFAULT else {"sampler": name} | flags


def build_sampler(options: SamplerOptions, depth: int) -> Sampler:
    given, name = changed(options), options.sampler or _DEFAULT
    given.pop("sampler", None)
    kind = resolve_name(SAMPLERS[name])
    field_of = {kind.flag_names.get(field.name, field.name): field.name for field in fields(kind)}
    for option in given:
        if option not in field_of:
            takes = ", ".join(flag(other) for other in vars(options) if other in field_of)
            raise OptionError(f"The {name} sampler does not take {flag(option)}. Its flags are: {takes or 'none'}.")
    return kind(**{field_of[option]: value for option, value in given.items()}).for_depth(depth)
