"""The row order of a graph that is stored by partition."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.ids import check_ids
from scalegnn.kernels.csr import row_of_entries


@dataclass(frozen=True, eq=False)
class Layout:
    """Row r holds the user's node `ids[r]`, and part p is the rows `starts[p]` to `starts[p + 1]`.

    Everything inside scalegnn counts in rows. Ids are translated where they come in and go out.
    """

    ids: np.ndarray
    starts: np.ndarray

    @property
    def num_parts(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def rows(self) -> np.ndarray:
        """The row of each id."""
        rows = np.full(len(self.ids), -1, np.int64)
        rows[self.ids] = np.arange(len(self.ids))
        return rows

    def part_of_rows(self) -> np.ndarray:
        return row_of_entries(self.starts, np.int32)

    def check(self, where: str) -> None:
        check_ids(self.ids, len(self.ids), where)
        if self.rows.min(initial=0) < 0:
            raise DataError(f"{where}: node {self.rows.argmin()} has no row.")
        if self.starts[:1].tolist() != [0] or self.starts[-1] != len(self.ids) or (np.diff(self.starts) <= 0).any():
            raise DataError(f"{where}: the parts' offsets do not rise from 0 to {len(self.ids)}.")
