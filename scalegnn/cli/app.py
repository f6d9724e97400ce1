"""The `scalegnn` command."""

import io
import sys
from typing import Annotated

import typer

from scalegnn import __version__
from scalegnn.cli.coarsen import coarsen
from scalegnn.cli.compare import compare
from scalegnn.cli.cost import cost
from scalegnn.cli.flags import with_flags
from scalegnn.cli.graphs import import_, info
from scalegnn.cli.hardware import hardware
from scalegnn.cli.output import plain_warnings
from scalegnn.cli.plan import plan
from scalegnn.cli.predict import predict
from scalegnn.cli.recipes import recipes
from scalegnn.cli.train import train
from scalegnn.errors import RankError, ScaleGNNError
from scalegnn.options import NOT_COMPARED
from scalegnn.ranks import rank

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (train, import_, info, predict, coarsen, plan, compare, cost, recipes, hardware):
    app.command(_command.__name__.rstrip("_"))(with_flags(_command, NOT_COMPARED if _command is compare else ()))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"scalegnn {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train PyTorch Geometric models on graphs that are too big for them."""


def main() -> None:
    plain_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a column's name must not end a command in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="scalegnn")
    except ScaleGNNError as error:
        print(f"Error{f' on rank {rank()}' if rank() else ''}: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, RankError) else 2)
