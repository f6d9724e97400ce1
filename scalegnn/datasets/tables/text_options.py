"""What the options for text mean beside each other, and beside `like`."""

from collections.abc import Sequence

from scalegnn.datasets.tables.encoders import ColumnEncoder, Encoder
from scalegnn.datasets.tables.nodes import NodeTable
from scalegnn.datasets.tables.text_models import Embedded, TextModel
from scalegnn.errors import OptionError
from scalegnn.options import TableOptions, flag


def check(options: TableOptions, like: Sequence[ColumnEncoder], *, has_matrix: bool) -> None:
    given = [name for name in ("text_encoder", "vocabulary") if getattr(options, name) != getattr(TableOptions, name)]
    if len(given) == 2:
        raise OptionError("--vocabulary is for TF-IDF, and a text encoder has its own. Leave it out.")
    if given and not options.text and not like:
        raise OptionError(f"{flag(given[0])} goes with --text, which names the columns of text.")
    if options.text and has_matrix:
        raise OptionError("A matrix of features is taken as it is, so --text cannot add to it. Make it a list column.")
    if like and options.text_encoder is not None and not any(isinstance(one, Embedded) for one in like):
        raise OptionError("`like` decides the features, and it has none from a text encoder. Leave that out.")


def check_columns(nodes: NodeTable, columns: Sequence[int], like: Sequence[ColumnEncoder]) -> None:
    """With `like`, --text may repeat what the earlier import was given, so that one command serves for both."""
    for column in columns:
        name = nodes.names[column]
        if column in nodes.reserved and column != nodes.id_column:
            raise OptionError(f"Column {name!r} is the label or the split, so it cannot be a feature.")
        if like and column not in (nodes.table.column(one.name) for one in like if not isinstance(one, Encoder)):
            raise OptionError(f"`like` decides the features, and it does not read {name!r} as text. Leave out --text.")


def model_for(options: TableOptions, like: Sequence[ColumnEncoder]) -> TextModel | None:
    """With `like`, --text-encoder says where that model is now."""
    wanted = [one for one in like if isinstance(one, Embedded)]
    if options.text_encoder is None and not wanted:
        return None
    model = TextModel(wanted[0].model if options.text_encoder is None else options.text_encoder)
    for one in wanted:
        model.check_is(one)
    return model
