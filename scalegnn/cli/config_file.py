"""`--config FILE.yaml`, whose keys are a command's flags. Its values are read as text, just as the flags' are."""

from pathlib import Path
from typing import Annotated

import typer
import yaml

from scalegnn.checks import unknown
from scalegnn.errors import OptionError, StorageError

_SWITCHED_ON = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = ("", "~", "null")


def _root_of(path: Path) -> yaml.MappingNode:
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.BaseLoader)  # it makes no Python objects
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise OptionError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise OptionError(f"{path} must have a flag and its value on each line, as in `batch-size: 512`.")
    return root


def _scalar(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise OptionError("This is nested too deeply. A value is a word, a number, or one list or mapping of those.")
    return str(node.value)


def _as_typed(node: yaml.Node) -> str | None:
    """What would follow the flag: [15, 10] is 15,10, and {author: 64} is author=64. None leaves the default."""
    if isinstance(node, yaml.SequenceNode):
        return ",".join(map(_scalar, node.value))
    if isinstance(node, yaml.MappingNode):
        return ",".join(f"{_scalar(key)}={_scalar(value)}" for key, value in node.value)
    return None if node.style is None and node.value in _NOTHING else str(node.value)


def _value_of(context: typer.Context, key: str, node: yaml.Node) -> tuple[str, object]:
    """The name of the key's parameter, and its value."""
    parameters = {}  # by key, each with whether that key means its opposite
    for one in context.command.params:
        for name in (*one.opts, *one.secondary_opts):
            parameters[name.lstrip("-").lower()] = one, name in one.secondary_opts
            if name.startswith("--no-") and not one.secondary_opts:
                parameters[name.removeprefix("--no-")] = one, True
    del parameters["config"]
    if (name := key.lstrip("-").replace("_", "-")) not in parameters:
        raise unknown("flag", key, parameters)
    (parameter, is_opposite), text = parameters[name], _as_typed(node)
    if text is None:
        return str(parameter.name), None
    if getattr(parameter, "is_flag", False):
        if text.lower() not in _SWITCHED_ON:
            raise OptionError(f"`{key}` is true or false, not {text!r}.")
        return str(parameter.name), _SWITCHED_ON[text.lower()] != is_opposite
    try:
        return str(parameter.name), parameter.process_value(context, text)
    except typer.BadParameter as error:
        raise OptionError(f"`{key}`: {error.message}") from None


def _use(context: typer.Context, path: str | None) -> None:
    """The file's values become the defaults, so a flag that is typed wins."""
    if path is None:
        return
    values = {}
    for key, node in _root_of(Path(path).expanduser()).value:
        try:
            name, value = _value_of(context, _scalar(key), node)
            if name in values:
                raise OptionError(f"`{key.value}` is given twice. Keep one.")
        except OptionError as error:
            raise OptionError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
        values[name] = value
    context.default_map = {name: value for name, value in values.items() if value is not None}


ConfigFile = Annotated[
    str | None,
    typer.Option(
        "--config", callback=_use, is_eager=True, help="Read flags from this YAML file. Those that you type win."
    ),
]
