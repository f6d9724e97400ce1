"""PyG's node data sets by name. PyG downloads and parses them."""

import pickle
import tempfile
from pathlib import Path

from scalegnn.errors import DataError, ScaleGNNError, StorageError
from scalegnn.files import spill_folder
from scalegnn.graph.data import GraphData

# Our name: PyG's class, and the arguments that follow its root.
NAMES: dict[str, tuple[str, ...]] = {
    "amazon-computers": ("Amazon", "Computers"),
    "amazon-photo": ("Amazon", "Photo"),
    "amazon-products": ("AmazonProducts",),
    "cora": ("Planetoid", "Cora"),
    "citeseer": ("Planetoid", "CiteSeer"),
    "pubmed": ("Planetoid", "PubMed"),
    "coauthor-cs": ("Coauthor", "CS"),
    "coauthor-physics": ("Coauthor", "Physics"),
    "reddit": ("Reddit",),
    "flickr": ("Flickr",),
}

_PLANETOID_CLASSES = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("scipy.sparse.csr", "csr_matrix"),
    ("collections", "defaultdict"),
    ("__builtin__", "list"),
}


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def canonical(name: str) -> str | None:
    """Case and punctuation do not count, and PyG's class may come first, as in Planetoid/Cora."""
    for ours, theirs in NAMES.items():
        if _letters(name) in (_letters(ours), _letters("".join(theirs))):
            return ours
    return None


def planetoid_in(folder: Path) -> str | None:
    """The Planetoid data set whose raw files PyG left in `folder`, such as data/Cora."""
    name = canonical(folder.resolve().name)
    is_ours = name is not None and NAMES[name] == ("Planetoid", folder.resolve().name)
    return name if is_ours and (folder / "raw" / f"ind.{name}.graph").is_file() else None


class _Inert(dict[object, object]):
    """Stands in for every class while a pickle is screened."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Screen(pickle.Unpickler):
    """Planetoid is published only as pickles. PyG gets to read one only if it names nothing but arrays."""

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in _PLANETOID_CLASSES:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return _Inert


def _screen(path: str) -> None:
    try:
        with open(path, "rb") as file:
            _Screen(file, encoding="latin1").load()
    except Exception as error:
        raise DataError(f"{path} is not a Planetoid file ({error}). Delete it to download it again.") from error


def read_named(name: str, root: Path, *, directed: bool) -> GraphData:
    """`root` is what PyG's class takes. Only missing raw files are written to it."""
    import torch_geometric.datasets

    from scalegnn.datasets.pyg import from_pyg

    kind, *arguments = NAMES[name]
    original = getattr(torch_geometric.datasets, kind)
    with tempfile.TemporaryDirectory(dir=spill_folder()) as scratch:

        class Named(original):  # type: ignore[misc, valid-type]
            processed_dir = scratch  # PyG's processed files are pickles: never read one that is already there

            def process(self) -> None:
                if kind == "Planetoid":
                    for path in self.raw_paths:
                        if not path.endswith(".index"):
                            _screen(path)
                super().process()

        try:
            dataset = Named(str(root), *arguments)
        except ScaleGNNError:
            raise
        except Exception as error:  # PyG's downloads and parsers raise whatever their libraries do
            raise StorageError(
                f"PyG could not download or read {name} under {root}: {error!r}. Check the connection, and "
                "delete any half-written file in its raw folder."
            ) from error
        return from_pyg(dataset, task=None, direction="keep" if directed else "symmetrise")
