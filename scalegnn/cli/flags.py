"""Flags made from the options that the Python API declares."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import Field, fields, is_dataclass
from typing import Annotated

import typer

from scalegnn.checks import Checked
from scalegnn.cli.config_file import ConfigFile
from scalegnn.cli.recipes import look_up


def _parameter(field: Field[object], panel: str) -> inspect.Parameter:
    rules, name = field.metadata, field.name.replace("_", "-")
    names = [f"--no-{name}" if field.default is True else f"--{name}"]
    if rules["kind"] is bool and field.default is None:  # its default depends on the run
        names = [f"--{name}/--no-{name}"]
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


def _groups_in(several: type) -> list[type]:
    """A dataclass of classes of options. Its last field takes the names of the flags that were given."""
    return list(several.__annotations__.values())[:-1]


def with_flags(command: Callable[..., None], without: Collection[str] = ()) -> Callable[..., None]:
    """Turn each parameter that is a class of options, or a dataclass of such classes, into their flags.

    A `recipe` gives their defaults. A command that takes one takes --config too, whose values count as typed.
    """
    declared = inspect.signature(command).parameters
    groups = {
        name: p.annotation
        for name, p in declared.items()
        if isinstance(p.annotation, type) and is_dataclass(p.annotation)
    }

    def flags(group: type[Checked]) -> list[Field[object]]:
        return [field for field in fields(group) if field.metadata.get("flag", True) and field.name not in without]

    def parameters_of(group: type) -> list[inspect.Parameter]:
        if not issubclass(group, Checked):
            return [parameter for kind in _groups_in(group) for parameter in parameters_of(kind)]
        return [_parameter(field, group.__name__.removesuffix("Options")) for field in flags(group)]

    def built(group: type, values: dict[str, object], typed: set[str]) -> object:
        if not issubclass(group, Checked):
            return group(*[*(built(kind, values, typed) for kind in _groups_in(group)), frozenset(typed)])
        given = {field.name: values.pop(field.name) for field in flags(group)}
        return group(**given | {field.name: not given[field.name] for field in flags(group) if field.default is True})

    @functools.wraps(command)
    def run(context: typer.Context, **values: object) -> None:
        values.pop("config", None)
        typed = {name for name in values if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"}
        if values.get("recipe") is not None:
            of_recipe = look_up(str(values["recipe"])).defaults(typed, values)
            values, typed = values | of_recipe, typed | of_recipe.keys()
        options = {name: built(group, values, typed) for name, group in groups.items()}
        command(**values, **options)

    parameters = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for name, p in declared.items() if name not in groups]
    parameters.append(inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context))
    if "recipe" in declared:
        parameters.append(
            inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=ConfigFile)
        )
    parameters += [parameter for group in groups.values() for parameter in parameters_of(group)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
