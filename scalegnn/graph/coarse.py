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
    """`graph.coarsening`, for a coarse graph. The arrays count in node ids.

    Attributes:
        mapping: [original nodes], the coarse node of each; -1 for one that was left out.
        sizes: [nodes], the original nodes in each.
        label_counts: [nodes], the labelled training nodes among those. They weigh a node's loss.
        label_distribution: float32 [nodes, classes or targets], the mean of their labels; NaN without any.
        feature_spread: float32 [features], the standard deviation of a node about its coarse node.
        report: the method, and nodes, edges and bytes before and after, label purity and seconds.
    """

    mapping: np.ndarray = field(repr=False)
    sizes: np.ndarray = field(repr=False)
    label_counts: np.ndarray = field(repr=False)
    label_distribution: np.ndarray = field(repr=False)
    feature_spread: np.ndarray = field(repr=False)
    report: JsonObject

    def lift(self, values: object, *, fill: float = float("nan")) -> "torch.Tensor":
        """A row for each original node, from one for each coarse node, such as logits or embeddings.

        Nodes that were left out get `fill`; for whole numbers that is -1 by default.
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
