"""Where the files of a typed OGB data set, such as ogbn-mag, lie in its folder."""

import csv
from dataclasses import dataclass
from pathlib import Path

from scalegnn.datasets.numeric_csv import find_csv, read_text
from scalegnn.datasets.split_files import read_splits
from scalegnn.errors import DataError
from scalegnn.graph.schema import Relation
from scalegnn.graph.splits import Split

_BETWEEN = "___"  # the parts of a relation, in its folder's name


def _rows(path: Path) -> list[list[str]]:
    lines = read_text(path).decode("utf-8-sig", errors="replace").splitlines()
    return [[cell.strip() for cell in row] for row in csv.reader(filter(str.strip, lines))]


def _is_folder_name(name: str) -> bool:
    return name not in ("", "..") and Path(name).name == name


@dataclass(frozen=True)
class TypedLayout:
    """It also reads what PyG's OGB_MAG leaves, which has `split` inside `raw` and no list of the relations."""

    folder: Path

    def node_counts(self) -> dict[str, int]:
        """By name, as ogb orders them."""
        if (path := find_csv(self.folder / "raw", "num-node-dict")) is None:
            raise DataError(f"{self.folder / 'raw'} has relations, and lacks num-node-dict.csv.gz.")
        try:
            names, counts = _rows(path)
            found = dict(sorted(zip(names, map(int, counts), strict=True)))
        except (ValueError, csv.Error):
            found = {}
        if not found or min(found.values()) < 0 or not all(map(_is_folder_name, found)):
            raise DataError(f"{path} should have one line with the node types, and one with their numbers of nodes.")
        return found

    def relations(self) -> list[Relation]:
        """Sorted, as ogb has them."""
        where = self.folder / "raw" / "relations"
        listed = [path.name.split(_BETWEEN) for path in where.iterdir() if path.is_dir() and path.name[0] != "."]
        if path := find_csv(self.folder / "raw", "triplet-type-list"):
            where, listed = path, _rows(path)
        types = self.node_counts()
        for parts in listed:
            if len(parts) != 3 or not set(parts[::2]) <= types.keys() or not _is_folder_name(parts[1]):
                raise DataError(
                    f"{where}: {', '.join(parts)!r} is not a source type, a name and a target type. The types are "
                    f"{', '.join(types)}."
                )
        return sorted({(source, name, target) for source, name, target in listed})

    def edges_of(self, relation: Relation) -> Path:
        return self.folder / "raw" / "relations" / _BETWEEN.join(relation)

    def features_of(self, node_type: str) -> Path:
        return self.folder / "raw" / "node-feat" / node_type

    def labels_of(self, node_type: str) -> Path:
        return self.folder / "raw" / "node-label" / node_type

    def splits(self, node_type: str, num_nodes: int, first: str | None) -> list[Split]:
        """The split that is called `first` comes first."""
        kinds = [*self.folder.glob("split/*"), *self.folder.glob("raw/split/*")]
        folders = [kind / node_type for kind in sorted(kinds, key=lambda kind: (kind.name != first, kind))]
        return [split for path in folders if path.is_dir() for split in read_splits(path, num_nodes)]
