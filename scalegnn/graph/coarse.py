"""What ties a coarse graph to its original."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from scalegnn.errors import DataError
from scalegnn.files import JsonObject
from scalegnn.graph.ids import as_array

if TYPE_CHECKING:
    import torch

# Each stored array's types and ranks.
ARRAYS = {
    "mapping": (("int32", "int64"), (1,)),
    "sizes": (("int64",), (1,)),
    "label_counts": (("int64",), (1,)),
    "label_distribution": (("float32",), (2,)),
    "feature_spread": (("float32",), (1,)),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Coarsening:
    """What ties a coarse graph to its original. You get it as `graph.coarsening`.

    Attributes:
        mapping: integers [original nodes], with the coarse node of each, or -1 if it was left out.
        sizes: integers [coarse nodes], with the number of original nodes in each.
        label_counts: [coarse nodes], with the number of labelled training nodes among those. It weighs a node's loss.
        label_distribution: float32 [coarse nodes, classes or targets], the mean of their labels. It is NaN for a node
            that has none.
        feature_spread: float32 [features], the standard deviation of the original nodes about their coarse nodes.
        report: the method, its seconds and label purity, and the nodes, edges and bytes before and after.
    """

    mapping: np.ndarray = field(repr=False)
    sizes: np.ndarray = field(repr=False)
    label_counts: np.ndarray = field(repr=False)
    label_distribution: np.ndarray = field(repr=False)
    feature_spread: np.ndarray = field(repr=False)
    report: JsonObject

    def lift(self, values: object, *, fill: float = float("nan")) -> "torch.Tensor":
        """Give each original node the row of its coarse node.

        Args:
            values: a tensor or array [coarse nodes, ...], such as logits or embeddings.
            fill: the value for nodes that were left out. For whole numbers the default is -1.

        Returns:
            A tensor [original nodes, ...] of the same dtype.
        """
        import torch

        if (rows := as_array(values)).shape[:1] != self.sizes.shape:
            raise DataError(
                f"`lift` takes a row for each of the {len(self.sizes)} coarse nodes, not {list(rows.shape)}."
            )
        if not -1 <= self.mapping.min(initial=0) <= self.mapping.max(initial=0) < len(self.sizes):
            raise DataError(f"The coarse graph maps a node to none of its {len(self.sizes)}.")
        if np.isnan(fill) and rows.dtype.kind != "f":
            fill = -1 if rows.dtype.kind == "i" else 0
        out = rows[self.mapping]
        out[self.mapping < 0] = fill
        return torch.from_numpy(out)
