"""Flags made from the options that the Python API declares."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import Field, is_dataclass
from typing import Annotated, Any

import typer

from scalegnn.cli.recipes import look_up
from scalegnn.options import fields


def _parameter(field: Field[Any], panel: str) -> inspect.Parameter:
    rules, name = field.metadata, field.name.replace("_", "-")
    names = [f"--no-{name}" if field.default is True else f"--{name}"]
    text, default = rules["help"], field.default
    if default is True:  # a switch that turns something off
        text, default = f"Do not {text[0].lower()}{text[1:]}", False
    if "choices" in rules:
        text += f" One of: {', '.join(rules['choices'])}."
    flag = typer.Option(*names, help=text, rich_help_panel=panel, show_default=default is not None)
    kind = rules["kind"] if default is not None else rules["kind"] | None
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag]
    )


def with_flags(command: Callable[..., None], without: Collection[str] = ()) -> Callable[..., None]:
    """Turn each parameter that is a class of options into that class's flags. A `recipe` gives their defaults."""
    own = inspect.signature(command).parameters
    groups = {
        name: p.annotation for name, p in own.items() if isinstance(p.annotation, type) and is_dataclass(p.annotation)
    }

    def flags(options: type) -> list[Field[Any]]:
        return [field for field in fields(options) if field.metadata.get("flag", True) and field.name not in without]

    @functools.wraps(command)
    def run(context: typer.Context, **values: Any) -> None:
        built = {}
        if values.get("recipe") is not None:
            typed = {name for name in values if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"}
            values |= look_up(values["recipe"]).defaults(typed, values)
        for name, options in groups.items():
            given = {field.name: values.pop(field.name) for field in flags(options)}
            switches = {field.name: not given[field.name] for field in flags(options) if field.default is True}
            built[name] = options(**given | switches)
        command(**values, **built)

    parameters = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for name, p in own.items() if name not in groups]
    parameters.append(inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context))
    for options in groups.values():
        parameters += [_parameter(field, options.__name__.removesuffix("Options")) for field in flags(options)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
