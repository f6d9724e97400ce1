"""The ids that a user's tables gave the nodes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from scalegnn.errors import DataError

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, eq=False)
class NodeNames:
    """Node i is called `text[offsets[i]:offsets[i + 1]]`, in UTF-8."""

    offsets: np.ndarray  # int64 [nodes + 1]
    text: np.ndarray  # uint8
    are_integers: bool  # they came in a column of integers, and go out in one

    @classmethod
    def of(cls, texts: "pa.Array", *, are_integers: bool) -> "NodeNames":
        """From Arrow's large strings."""
        offsets = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset : texts.offset + len(texts) + 1]
        text = np.frombuffer(texts.buffers()[2], np.uint8)[offsets[0] : offsets[-1]]
        return cls(offsets - offsets[0], text, are_integers)

    def text_of(self, node: int) -> str:
        return self.text[self.offsets[node] : self.offsets[node + 1]].tobytes().decode(errors="replace")

    def texts(self) -> "pa.Array":
        """As Arrow's large strings."""
        import pyarrow as pa

        buffers = pa.py_buffer(self.offsets), pa.py_buffer(self.text)
        try:
            (texts := pa.LargeStringArray.from_buffers(len(self.offsets) - 1, *buffers)).validate(full=True)
        except (pa.ArrowException, IndexError) as error:
            raise DataError(f"The graph's node ids are damaged ({error}). Import it again.") from error
        return texts

    def typed(self) -> "pa.Array":
        import pyarrow as pa

        try:
            return self.texts().cast(pa.int64()) if self.are_integers else self.texts()
        except pa.ArrowInvalid:  # too large, or joined by ids that are text
            return self.texts()

    def find(self, texts: "pa.Array") -> np.ndarray:
        """The node of each of Arrow's strings; -1 for none. Only those asked for are hashed and held."""
        import pyarrow as pa
        import pyarrow.compute as pc

        distinct = pc.unique(texts := texts.cast(pa.large_string()))
        places = pc.index_in(self.texts(), distinct).fill_null(-1).to_numpy()
        nodes = np.full(len(distinct), -1)
        nodes[places[places >= 0]] = np.flatnonzero(places >= 0)
        return nodes[pc.index_in(texts, distinct).to_numpy()]
