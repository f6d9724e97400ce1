"""The YAML file that describes a typed graph's tables. Every scalar in it is text, and it can make no Python object."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import yaml

from scalegnn.checks import unknown
from scalegnn.datasets.tables.feature_table import is_feature_table
from scalegnn.errors import DataError, OptionError, ScaleGNNError, StorageError
from scalegnn.options import SourceOptions, TableOptions, changed, flag

_READING = ("header", "separator", "decimal", "encoding", "missing")
_OF_NODES = ("id", "label", "features", "text", "vocabulary", "text_encoder", "split", "task", "seed", "feature_format")
_OF_EDGES = ("src", "dst", "weight", "edge_features", "directed", "unknown")
_NAMING = ("src_type", "dst_type", "name")
# At the top of the file, these hold for every table that does not set them itself.
_SHARED = (*_READING, "directed", "unknown", "seed", "feature_format", "like")
# These are for the graph as a whole, and so for its target.
_OF_GRAPH = ("target", "task", "split", "time", "holdout")
_LISTS = ("table", "label", "features", "text", "edge_features", "missing")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_FIELDS = {one.name: (group, one) for group in (TableOptions, SourceOptions) for one in fields(group)}
_MOST_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class TableEntry:
    """One table and its options. A table of edges may name its `src_type`, `dst_type` and `name` in `naming`."""

    table: object = None
    options: TableOptions = field(default_factory=TableOptions)
    loading: SourceOptions = field(default_factory=SourceOptions)
    naming: Mapping[str, str] = field(default_factory=dict)
    file: Path | None = None  # the YAML file, if there is one
    line: int = 0
    lines: Mapping[str, int] = field(default_factory=dict)  # of each text that is a key's value, and of each `key`

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """An error within names the line: that of a value that it quotes, or else the entry's first."""
        try:
            yield
        except ScaleGNNError as error:
            if self.file is None:
                raise
            message = re.sub(r"--([a-z-]+)", _as_key, str(error))
            quoted = [(message.index(text), line) for text, line in self.lines.items() if text in message]
            raise type(error)(f"{self.file}, line {min(quoted, default=(0, self.line))[1]}: {message}") from None


def _as_key(match: re.Match[str]) -> str:
    key = "table" if match[1] == "nodes" else match[1].replace("-", "_")
    return f"`{key}`" if key in (*_FIELDS, "table") else match[0]


@dataclass(frozen=True, kw_only=True)
class GraphTables:
    """All tables of a typed graph. `whole` has the options of the graph, and of the types that have no table."""

    whole: TableEntry
    edges: Sequence[TableEntry]
    nodes: Mapping[str, TableEntry] = field(default_factory=dict)
    unnamed_nodes: TableEntry | None = None  # of one of the two types of a bipartite graph


def is_graph_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith((".yaml", ".yml"))


def bipartite_tables(edges: object, nodes: object, options: TableOptions, loading: SourceOptions) -> GraphTables:
    of_nodes = TableEntry(table=nodes, options=options, loading=loading)
    is_described = nodes is not None or changed(options).keys() & {"id", "label", "features", "text"}
    return GraphTables(
        whole=TableEntry(options=TableOptions(like=options.like, quiet=options.quiet), loading=loading),
        edges=[replace(of_nodes, table=edges)],
        unnamed_nodes=of_nodes if is_described else None,
    )


def read_graph_file(source: object, options: TableOptions, loading: SourceOptions) -> GraphTables:
    """What `options` and `loading` change takes the place of the same key at the top of the file."""
    assert isinstance(source, str | os.PathLike)
    reader = _Reader(Path(source).expanduser())
    if for_one := sorted(changed(options).keys() - {*_SHARED, "quiet"}):
        raise OptionError(f"{flag(for_one[0])} is for one table. Write `{for_one[0]}` beside that table in {source}.")
    root = reader.root()
    top = reader.mapping(root, "The file", ("nodes", "edges", *_SHARED, *_OF_GRAPH))
    listed_nodes, listed_edges = top.pop("nodes", None), top.pop("edges", None)
    if not isinstance(listed_edges, yaml.SequenceNode) or not listed_edges.value:
        example = "as in `edges: [{table: follows.csv, src: user, dst: page}]`"
        raise reader.error(listed_edges or root, f"`edges` must be a list of one table or more, {example}.")
    whole = reader.entry(root, top, TableEntry())
    whole = replace(
        whole, options=replace(whole.options, **changed(options)), loading=replace(whole.loading, **changed(loading))
    )
    shared = replace(whole, loading=replace(whole.loading, task=None, split=None))
    nodes, edges = {}, []
    for name, node in ({} if listed_nodes is None else reader.mapping(listed_nodes, "`nodes`", None)).items():
        nodes[name] = reader.entry(node, reader.table(node, f"The type {name!r}", _OF_NODES), shared)
    for node in listed_edges.value:
        if "table" not in (keys := reader.table(node, "Each item of `edges`", (*_OF_EDGES, *_NAMING))):
            raise reader.error(node, "these edges need a `table`, which is the path of their file.")
        edges.append(reader.entry(node, keys, shared))
    return GraphTables(whole=whole, edges=edges, nodes=nodes)


def files_read(tables: GraphTables) -> Iterator[Path]:
    """Every file whose change could change the graph. Some may not exist."""
    for entry in (tables.whole, *tables.nodes.values(), *tables.edges):
        assert entry.file is not None
        yield entry.file
        split = entry.loading.split
        named = [entry.options.features, entry.options.like, *(split.values() if isinstance(split, Mapping) else ())]
        named += entry.table if isinstance(entry.table, list) else [entry.table]
        named += [entry.file.parent / Path(split).expanduser()] if isinstance(split, str) else []
        for path in (one for one in named if isinstance(one, Path)):
            found = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
            yield from (file for one in found for file in (one.rglob("*") if one.is_dir() else [one]))


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    def error(self, node: yaml.Node, message: str) -> OptionError:
        return OptionError(f"{self._path}, line {node.start_mark.line + 1}: {message}")

    def root(self) -> yaml.Node:
        try:
            with open(self._path, "rb") as file:
                content = file.read(_MOST_BYTES + 1)
            if len(content) > _MOST_BYTES:
                raise DataError(f"{self._path} is too large to describe a graph: the limit is {_MOST_BYTES:,} bytes.")
            root = yaml.compose(content, yaml.BaseLoader)
        except OSError as error:
            raise StorageError(f"Cannot read {self._path}: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:
            line = 1 + (error.problem_mark.line if error.problem_mark else 0)
            start = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
            advice = (
                "Indent with spaces, and quote a value that has a colon, a comma or brackets in it, or starts with *."
            )
            raise DataError(f"{self._path}, line {line}: this is not YAML ({error.problem}{start}). {advice}") from None
        except yaml.reader.ReaderError as error:
            line = 1 + content.count(b"\n", 0, error.position)
            raise DataError(f"{self._path}, line {line}: this is not text in UTF-8. Save the file as that.") from None
        except RecursionError:
            raise DataError(f"{self._path} is nested too deeply to describe a graph.") from None
        if root is None:
            raise DataError(f"{self._path} is empty. It needs `edges`, and may have `nodes`.")
        return root

    def mapping(self, node: yaml.Node, what: str, known: Sequence[str] | None) -> dict[str, yaml.Node]:
        if _is_empty(node):
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self.error(
                node, f"{what} must have keys and values, as in `key: value`, with a space after the colon."
            )
        found: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if (name := self._text(key, "A key")) in found:
                raise self.error(key, f"{name!r} is given twice. Keep one.")
            if known is not None and name not in known:
                is_elsewhere = name in (
                    *_OF_NODES,
                    *_OF_EDGES,
                    *_NAMING,
                    *_SHARED,
                    *_OF_GRAPH,
                    "table",
                    "nodes",
                    "edges",
                )
                elsewhere = f"{name!r} does not belong here. {what} takes: {', '.join(known)}."
                unused = [one for one in known if one not in (other.value for other, _ in node.value)]
                raise self.error(key, elsewhere if is_elsewhere else str(unknown("key", name, unused)))
            found[name] = value
        return found

    def table(self, node: yaml.Node, what: str, known: Sequence[str]) -> dict[str, yaml.Node]:
        """A path alone stands for `table: path`."""
        if isinstance(node, yaml.ScalarNode) and node.value:
            return {"table": node}
        return self.mapping(node, what, ("table", *known, *_READING))

    def entry(self, node: yaml.Node, keys: Mapping[str, yaml.Node], shared: TableEntry) -> TableEntry:
        chosen: dict[type, TableOptions | SourceOptions] = {TableOptions: shared.options, SourceOptions: shared.loading}
        table, naming, lines = None, {}, {}
        for key, given in keys.items():
            value, lines[f"`{key}`"] = self._value(key, given), given.start_mark.line + 1
            for item in given.value if isinstance(given, yaml.SequenceNode) else [given]:
                lines.setdefault(repr(item.value), item.start_mark.line + 1)
            if key == "table":
                table = value
            elif key in _NAMING:
                naming[key] = str(value)
            else:
                try:
                    chosen[_FIELDS[key][0]] = replace(chosen[_FIELDS[key][0]], **{key: value})  # type: ignore[arg-type]
                except OptionError as error:
                    raise self.error(given, str(error)) from None
        options, loading = chosen.values()
        assert isinstance(options, TableOptions) and isinstance(loading, SourceOptions)  # noqa: PT018
        line = keys.get("table", node).start_mark.line + 1
        return TableEntry(
            table=table, options=options, loading=loading, naming=naming, file=self._path, line=line, lines=lines
        )

    def _text(self, node: yaml.Node, what: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(node, f"{what} takes one value. Quote it if it starts with a bracket.")
        if _is_empty(node):
            raise self.error(node, f"{what} has no value. Give it one, or remove it.")
        return node.value

    def _beside(self, text: str) -> Path:
        path = Path(text).expanduser()
        is_pattern = not (self._path.parent / path).exists() and glob.escape(text) != text
        return Path(glob.escape(str(self._path.parent))) / path if is_pattern else self._path.parent / path

    def _value(self, key: str, node: yaml.Node) -> object:
        what = f"`{key}`"
        if isinstance(node, yaml.SequenceNode) and key in _LISTS:
            texts = [self._text(item, f"Each item of {what}") for item in node.value]
            if not texts and key == "table":
                raise self.error(node, "`table` lists no file.")
            return list(map(self._beside, texts)) if key == "table" else texts
        if isinstance(node, yaml.MappingNode) and key == "split":
            return {
                part: self._beside(self._text(one, f"`{part}`")) for part, one in self.mapping(node, what, None).items()
            }
        text, kind = self._text(node, what), _FIELDS[key][1].metadata["kind"] if key in _FIELDS else str
        is_matrix = key == "features" and (is_feature_table(text) or text.lower().endswith((".npy", ".npz")))
        if key in ("table", "like") or is_matrix or (key == "text_encoder" and self._beside(text).is_dir()):
            return self._beside(text)
        if key == "header" and text.lower() in _FLAGS:
            return "both" if _FLAGS[text.lower()] else "none"
        if kind is bool:
            return _FLAGS.get(text.lower(), text)
        return int(text) if kind is int and re.fullmatch(r"-?\d{1,18}", text) else text


def _is_empty(node: yaml.Node) -> bool:
    """Nothing was written, not even a pair of quotes."""
    return isinstance(node, yaml.ScalarNode) and node.value == "" and node.style is None
