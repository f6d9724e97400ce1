"""From whatever names a graph to a Graph."""

import dataclasses
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import numpy as np

from scalegnn.datasets import ogb_catalogue, pyg_catalogue, synthetic, synthetic_mag
from scalegnn.datasets.annotation import Annotations, annotate, is_index, keeps_split
from scalegnn.datasets.download import download
from scalegnn.datasets.given_links import chosen_split, from_pyg_links, is_link_split, is_pyg
from scalegnn.datasets.import_cache import Import, cache_path, cached, stamps
from scalegnn.datasets.link_graphs import (
    GivenPairs,
    check_already_split,
    check_link_options,
    lacks_validation,
    predicted_relation,
    with_links,
    without_link_options,
)
from scalegnn.datasets.table_import import from_tables
from scalegnn.errors import DataError, OptionError
from scalegnn.files import JsonObject, cache_folder, restore_folder, short_hash
from scalegnn.graph.data import GraphData
from scalegnn.graph.encoding import converted
from scalegnn.graph.integer_features import integers_beside
from scalegnn.graph.link_edges import LinkEdges
from scalegnn.graph.stored import MANIFEST, GraphWriter, graph_writer
from scalegnn.graph.typed import with_target
from scalegnn.options import LINK, SourceOptions, TableOptions, changed, documented, from_keywords
from scalegnn.progress import say
from scalegnn.public_graph import Graph, data_of
from scalegnn.ranks import local_size
from scalegnn.storage.remote import load_remote
from scalegnn.urls import is_url, named, shown

# PyG makes all features dense. Those with a smaller share of non-zeros than this are stored sparse again.
_BAG_OF_WORDS = 0.1
# Raise this when tables are read otherwise. Only their cached imports are then made again.
_TABLE_REVISION = 2
_TABLE = re.compile(r"\.(csv|tsv|txt|edges|edgelist|el|mtx|parquet|pq)(\.(gz|bz2|xz|zst|zip))?$")


def load(source: object, **options: object) -> Graph:
    """Open a graph from a name, a path, a URL or a PyG object.

    Downloads, OGB's files and synthetic graphs are converted once and cached. From then on they are mapped from
    disk, so they open at once and take no private memory. A PyG object or a .npz file is held in memory.

    Args:
        source: the name of a data set, such as "ogbn-products", "cora" or "synthetic:products:0.1". Or the path or URL
            of a .npz file or an OGB zip file; an OGB folder; a table of edges; a YAML file that lists tables; or a
            stored graph on a disk, in an object store or in Redis. Or a PyG Data, HeteroData or dataset, which is taken
            as it is; or PyG's (FeatureStore, GraphStore). With task="link", it may also be the three objects that
            RandomLinkSplit returns.

    It takes the options below as keywords. In Python, `split` may also be a dict of ids, masks or pairs under
    "train", "valid" and "test"."""
    if isinstance(source, Graph) and not options:
        return source
    return Graph(load_data(source, **options))


load.__doc__ = (load.__doc__ or "") + documented(SourceOptions)


def load_data(source: object, **options: object) -> GraphData:
    """`load` for the other packages. It also takes a GraphData."""
    if isinstance(source, Graph):
        source = data_of(source)
    if isinstance(source, GraphData) and not options:
        return source
    chosen = from_keywords(SourceOptions, options)
    found = _resolve(source, chosen)
    graph = found if isinstance(found, GraphData) else cached(found)
    graph = _within_cache(graph, chosen)
    graph = _annotated(graph, chosen)
    if not isinstance(source, GraphData):
        graph.origin = _origin(source, chosen)
    elif source.origin is not None:
        chosen_anew = _origin(source.origin["source"], chosen) or {}
        graph.origin = source.origin | {
            name: chosen_anew[name]
            for name in ("split", "task", "feature_format", "target", "time", "holdout")
            if name in options.keys() & chosen_anew
        }
    return graph


def _annotated(graph: GraphData, options: SourceOptions) -> GraphData:
    """A copy with the user's task and split for its nodes."""
    if graph.links is not None:
        if options.task != LINK:
            check_already_split(graph, options)
        return dataclasses.replace(graph)
    if options.task not in (None, graph.task):
        graph.verify(None)
    labels, splits = annotate((graph.labels, graph.splits), len(graph.nodes), graph.name, options, graph.names)
    if not keeps_split(options):
        splits = [{part: graph.to_rows(ids) for part, ids in split.items()} for split in splits]
    return graph.with_nodes(labels=labels, splits=splits)


def _within_cache(graph: GraphData, options: SourceOptions) -> GraphData:
    """A local graph that is larger than `cache_size` is streamed like a remote one, from a copy by partition."""
    size = graph.nbytes + (graph.edge_feature_bytes if graph.stored else 0)  # a Data's are in memory either way
    if graph.traffic is not None or size <= (options.cache_size or size):
        return graph
    from scalegnn.storage.upload import parts_for_streaming, stored_copy

    needs_parts = graph.layout is None and graph.schema is None  # a typed graph cannot have any
    if graph.stored and not needs_parts and graph.is_as_stored():
        return load_remote(str(Path(graph.stored.path).resolve()), options)
    return load_remote(str(stored_copy(graph, parts_for_streaming(graph) if needs_parts else None)), options)


def import_graph(source: str, destination: Path, options: SourceOptions) -> GraphData:
    """Like `load(source).save(destination)`, without a second copy in the cache."""
    found = _resolve(source, options)
    options = without_link_options(options) if options.task == LINK else options
    if isinstance(found, Import) and not cache_path(found).exists():
        with graph_writer(destination, found.name, found.feature_format) as writer:
            annotations = found.write(writer)
            writer.finish(*annotate(annotations, writer.num_nodes, found.name, options))
    else:
        graph = found if isinstance(found, GraphData) else cached(found)
        load_data(graph, **dataclasses.asdict(options)).save(destination)
    return GraphData.open(destination)


def _resolve(source: object, options: SourceOptions) -> GraphData | Import:
    check_link_options(options)
    found, format = (_find_links if options.task == LINK else _find)(source, options), options.feature_format
    if isinstance(found, Import):
        found = dataclasses.replace(found, feature_format=format)
    if options.target is not None and options.task != LINK:
        found = _with_target(found if isinstance(found, GraphData) else cached(found), options.target)
    if isinstance(found, Import):
        return dataclasses.replace(found, feature_format=format)
    with_features = {name: one for name, one in found.node_sets.items() if one.features.shape[1] or not found.schema}
    if format is None or all(nodes.features.format == format for nodes in with_features.values()):
        return found
    found.verify("Another `feature_format`")
    if found.stored is not None:
        return Import(found.name, found.contents(), found.write, format)
    for name, nodes in with_features.items():
        features = converted(nodes.features, format, f"{found.name}[{name!r}]" if found.schema else found.name)
        integers = integers_beside(features, nodes.integer_features)
        found = found.with_node_set(name, dataclasses.replace(nodes, features=features, integers=integers))
    return found


def _find_links(source: object, options: SourceOptions) -> GraphData | Import:
    """A stored graph is stored again without its held-out edges."""
    given = None
    if _is_tabular(source) and not isinstance(options.split, Mapping):
        return _find(source, options)
    if is_pyg(source):
        graph, relation, given = from_pyg_links(source, options.target, options.time)
    else:
        found = _find(source, without_link_options(options))
        if (links := (graph := found if isinstance(found, GraphData) else cached(found)).links) is not None:
            is_completed = lacks_validation(graph) and options.holdout is not None
            check_already_split(graph, dataclasses.replace(options, holdout=None) if is_completed else options)
            if not is_completed:
                return graph
            given, options = GivenPairs.of_splits(links.splits), dataclasses.replace(options, target=links.relation)
        elif options.time is not None:
            raise OptionError(f"`time` names a column of a table, or an attribute of a Data. {graph.name} has neither.")
        relation = predicted_relation(graph, options.target)
    given, seed = chosen_split(LinkEdges(graph, relation), given, options.split)
    split = partial(with_links, graph, relation, given, options.holdout, seed)
    if graph.stored is None:
        return split()
    identity = graph.contents(), relation, given and given.checksums(), options.holdout, seed
    return Import(graph.name, (LINK, *identity), lambda writer: split().write(writer))


def _with_target(graph: GraphData, target: str) -> GraphData | Import:
    """The target's nodes come first, so a stored graph is stored again for another one."""
    if graph.schema is None:
        raise OptionError(f"{graph.name} has one type of node, so there is no `target` to choose. Leave it out.")
    graph.schema.rows(target)
    if graph.stored is None or target == graph.target:
        return with_target(graph, target)
    return Import(graph.name, (graph.contents(), target), lambda writer: with_target(graph, target).write(writer))


def _is_frame(source: object) -> bool:
    library = type(source).__module__.partition(".")[0]
    return hasattr(source, "tocoo") or library in ("networkx", "pandas", "polars", "pyarrow")


def _is_tabular(source: object) -> bool:
    return _is_frame(source) or (isinstance(source, str | os.PathLike) and is_table(os.fspath(source)))


def _of_links(options: SourceOptions) -> JsonObject:
    """The options that the import of a table applies itself."""
    names = ("task", "split", "time", "holdout", "target") if options.task == LINK else ()
    return {name: value for name, value in changed(options).items() if name in names}


def _find(source: object, options: SourceOptions) -> GraphData | Import:
    if isinstance(source, GraphData):
        return source
    if _is_frame(source):
        return data_of(from_tables(source, directed=options.directed, **_of_links(options)))
    if not isinstance(source, str | os.PathLike):
        from scalegnn.datasets.pyg import from_pyg
        from scalegnn.storage.pyg_stores import from_stores, is_pair

        if is_link_split(source):
            raise OptionError("Three Data objects are taken for what RandomLinkSplit returns. Pass task='link'.")
        if is_pair(source):
            return from_stores(
                source, task=options.task, keep_split=keeps_split(options), cache_size=options.cache_size
            )
        return from_pyg(source, task=options.task, keep_split=keeps_split(options), target=options.target)
    text = os.fspath(source)
    if text.startswith("synthetic:"):
        kind, scale = synthetic.parse(text)
        if options.directed:
            raise OptionError(f"{text} is undirected. Leave out `directed`.")
        if kind == "mag":
            return Import(text, (kind, scale), partial(synthetic_mag.write_mag, scale=scale))
        return Import(text, scale, partial(synthetic.write_products, scale=scale))
    if _is_download(text):
        return _from_path(_fetch(text), options)
    if is_url(text):
        return load_remote(text.removesuffix(f"/{MANIFEST}"), options)
    restore_folder(Path(text).expanduser())
    if is_table(text):
        return _from_table(text, options)
    if _is_path(source):
        return _from_path(Path(text).expanduser(), options)
    if name := pyg_catalogue.canonical(text):
        return _from_pyg_name(name, options)
    if text.lower().startswith("ogb") and not Path(text).suffix:
        return _from_ogb_name(ogb_catalogue.look_up(text.replace("_", "-")), options)
    raise DataError(
        f"{named(text)} is neither an existing path nor a known data set. The names are: synthetic:products[:SCALE], "
        f"synthetic:mag[:SCALE], ogbn-products and OGB's other data sets, {', '.join(pyg_catalogue.NAMES)}."
    )


def _is_path(source: str | os.PathLike[str]) -> bool:
    return isinstance(source, os.PathLike) or (source != "" and os.path.exists(os.path.expanduser(source)))


def is_table(source: str | None) -> bool:
    """Whether a path is that of a table of edges, of a folder with nothing but its parts, or of a list of tables."""
    if source is None or is_url(source) or not (path := Path(source).expanduser()).exists():
        return False
    if path.suffix.lower() in (".yaml", ".yml"):
        return path.is_file()
    files = [one for one in path.iterdir() if one.name[0] not in "._"] if path.is_dir() else [path]
    return bool(files) and all(one.is_file() and _TABLE.search(one.name.lower()) for one in files)


def _from_table(source: str, options: SourceOptions) -> Import:
    from scalegnn.datasets.tables.graph_file import files_read, is_graph_file, read_graph_file
    from scalegnn.datasets.tables.importing import start_import
    from scalegnn.datasets.tables.reading import files_of

    loading = SourceOptions(directed=options.directed, **_of_links(options))
    if is_graph_file(source):
        loading = dataclasses.replace(loading, task=options.task, target=options.target)
        identity: object = stamps(files_read(read_graph_file(source, TableOptions(), loading))), changed(loading)
    else:
        identity = stamps(files_of(source) or ()), options.directed
        if options.task == LINK:
            identity = identity, changed(loading)

    def write(writer: GraphWriter) -> Annotations:
        job = start_import(source, None, TableOptions(), loading)
        found = job.write(writer)
        say(str(job.summary))
        return found

    return Import(Path(source).name, (_TABLE_REVISION, identity), write)


def _is_download(text: str) -> bool:
    return is_url(text) and shown(text).lower().endswith((".npz", ".zip"))


def _fetch(url: str) -> Path:
    parts = urlsplit(url)
    name = PurePosixPath(parts.path).name
    if parts.scheme not in ("http", "https") or parts.username:
        raise DataError(f"Cannot load {shown(url)}: a .npz or .zip file needs an http(s) URL with no login.")
    path = cache_folder() / "downloads" / short_hash(url) / name
    download(url, path)
    return path


def _from_path(path: Path, options: SourceOptions) -> GraphData | Import:
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if (path / MANIFEST).exists():
        if options.directed:
            say(f"{path} keeps its edges as they were stored; `directed` applies when a graph is imported.")
        with suppress(OSError):
            if b'"piece_chunks"' in (path / MANIFEST).read_bytes():  # copied down from an object store
                return load_remote(str(path.resolve()), options)
        return GraphData.open(path)

    # The readers need SciPy and Arrow, which a stored graph should not wait for.
    from scalegnn.datasets import npz, ogb

    if path.is_file() and path.suffix.lower() == ".npz":
        directed, task, keep_split = options.directed, options.task, keeps_split(options)
        read = partial(npz.read_npz, path, directed=directed, task=task, keep_split=keep_split)
        if local_size() == 1:
            return read()
        # Stored first, so that the ranks of a host map one copy.
        settings = {"directed": directed, "task": task, "own_split": keep_split}  # as in existing caches' keys
        key = _identity_with((stamps([path]), settings), npz.has_edge_attr(path))
        return Import(path.name, key, lambda writer: read().write(writer))
    if path.is_file() and path.suffix.lower() == ".zip":
        files = [path]
    elif path.is_dir() and (folder := ogb.find_folder(path)):
        if name := pyg_catalogue.planetoid_in(folder):
            return _from_pyg_name(name, dataclasses.replace(options, root=folder.resolve().parent))
        files = list(folder.glob("RELEASE_v*"))
        files += [file for part in ogb.PARTS for file in (folder / part).rglob("*")]
    elif path.suffix.lower() in (".pt", ".pth", ".pkl", ".pickle"):
        raise DataError(
            f"{path} is a pickle, which can run code when read. If you trust it, load it in Python and pass "
            "the Data to scalegnn.load."
        )
    else:
        raise DataError(
            f"{path} is not a stored graph (a folder with {MANIFEST}), an OGB folder (with raw/ in it), an OGB "
            "zip, a .npz file or a table of edges. For a table with another ending, use `import --edges`."
        )
    write = partial(ogb.write_ogb, path=path, directed=options.directed, task=options.task)
    identity = stamps(files), options.directed, options.task
    return Import(path.resolve().name, _identity_with(identity, ogb.has_edge_features(files)), write)


def _identity_with(identity: object, has_edge_features: bool) -> object:
    """Earlier versions left the edge features out of what they cached, so such a data set is imported again."""
    return (identity, "with edge features") if has_edge_features else identity


def _root(options: SourceOptions, default: str) -> Path:
    return Path(options.root).expanduser().resolve() if options.root else cache_folder() / "downloads" / default


def _from_ogb_name(entry: ogb_catalogue.Entry, options: SourceOptions) -> GraphData | Import:
    root = _root(options, "ogb")
    if (folder := root / entry.name.replace("-", "_") / "raw").is_dir():  # left by ogb's own loader
        return _from_path(folder.parent, options)

    def write(writer: GraphWriter) -> Annotations:
        from scalegnn.datasets.ogb import write_ogb

        archive = root / entry.url.rpartition("/")[2]
        if not archive.exists():  # the root may be read-only, and a download takes a lock there
            download(entry.url, archive)
        return write_ogb(writer, archive, directed=options.directed, task=None)

    return Import(entry.name, _identity_with((options.root and root, options.directed), entry.has_edge_features), write)


def _from_pyg_name(name: str, options: SourceOptions) -> Import:
    root = _root(options, pyg_catalogue.NAMES[name][0])

    def write(writer: GraphWriter) -> Annotations:
        graph = pyg_catalogue.read_named(name, root, directed=options.directed)
        x = graph.features.arrays.get("features")
        if writer.feature_format is None and x is not None and np.count_nonzero(x) < _BAG_OF_WORDS * x.size:
            writer.feature_format = "sparse"
        return graph.write(writer)

    return Import(name, (options.root and root, options.directed), write)


def _origin(source: object, options: SourceOptions) -> JsonObject | None:
    """Arguments that load the same graph from any working folder, if JSON can hold them."""
    if not isinstance(source, str | os.PathLike) or (options.task == LINK and isinstance(options.split, Mapping)):
        return None

    def absolute(path: object) -> str | None:
        return str(Path(path).expanduser().resolve()) if isinstance(path, str | os.PathLike) else None

    text, caches = os.fspath(source), options.cache_dir or options.cache_size
    if is_url(text) and text != shown(text):  # a login or a query may be a credential
        text = str(_fetch(text)) if _is_download(text) else shown(text)
    origin: JsonObject = {
        "source": absolute(text) if _is_path(text) else text,
        "split": int(options.split) if is_index(options.split) else absolute(options.split),
        "directed": options.directed,
        "task": options.task,
        "root": absolute(options.root),
        "feature_format": options.feature_format,
    }
    origin |= {name: value for name, value in changed(options).items() if name in ("target", "time", "holdout")}
    if options.task == LINK and not is_index(options.split):
        origin["split"] = options.split  # a column's name
    if isinstance(options.target, tuple | list):
        origin["target"] = "__".join(options.target)
    if caches:
        origin |= {"cache_dir": absolute(options.cache_dir), "cache_size": options.cache_size}
    return origin
