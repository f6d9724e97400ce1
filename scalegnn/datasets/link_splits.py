"""Dividing pairs of nodes into training, validation and test. An edge, its reverse and its repeats stay together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from scalegnn.errors import DataError
from scalegnn.graph.link_edges import is_among, pair_keys
from scalegnn.graph.links import NO_PAIRS, Pairs
from scalegnn.graph.splits import PARTS
from scalegnn.kernels.draws import uniforms
from scalegnn.kernels.random import derive_key
from scalegnn.options import DEFAULT_HOLDOUT

TRAIN, VALID, TEST = range(3)


def are_ratings(values: np.ndarray | None) -> bool:
    """Zeros and ones say whether a pair is a link. Any other numbers are to be predicted."""
    return values is not None and not np.isin(values, (0, 1)).all()


@dataclass(frozen=True, kw_only=True)
class Splitter:
    is_bipartite: bool
    is_rated: bool = False
    holdout: tuple[float, float] | None = None  # the shares of validation and test, if the user chose them
    seed: int = 0

    def keys(self, ends: np.ndarray) -> np.ndarray:
        return pair_keys(ends[:, 0], ends[:, 1], is_bipartite=self.is_bipartite)

    def true_keys(self, pairs: Pairs) -> np.ndarray:
        """Sorted, and without the pairs that are given as negatives."""
        return np.sort(self.keys(pairs.ends)[self._is_true(pairs)])

    def _is_true(self, pairs: Pairs) -> np.ndarray:
        return np.ones(len(pairs), bool) if pairs.values is None or self.is_rated else pairs.values > 0

    def drawn(self, keys: np.ndarray) -> np.ndarray:
        """Each key's part. It is a hash, so it depends neither on the other edges nor on their order."""
        valid, test = self.holdout or DEFAULT_HOLDOUT
        draws = uniforms(derive_key(self.seed, "links"), keys)[:, 0]
        return np.array([TEST, VALID, TRAIN], np.int8)[np.searchsorted([test, test + valid], draws, "right")]

    def by_time(self, times: np.ndarray, where: str) -> np.ndarray:
        """Each pair's part: the latest are for testing. Pairs of the same time are in one part."""
        (valid, test), ordered = self.holdout or DEFAULT_HOLDOUT, np.sort(times)
        lasts = [ordered[max(0, round((1 - share) * len(times)) - 1)] for share in (valid + test, test)]
        if lasts[0] == ordered[-1]:
            raise DataError(
                f"{where}: more than {valid + test:.0%} of the edges have the latest time, so none is left to hold "
                "out. Raise `holdout`, or split in another way."
            )
        return np.searchsorted(np.array(lasts), times, "left").astype(np.int8)

    def completed(self, pairs: Pairs, parts: np.ndarray) -> np.ndarray:
        """The user's parts. If they chose a `holdout`, a part that they lack is drawn from their training pairs."""
        if self.holdout is None:
            return parts
        drawn, lacking = self.drawn(self.keys(pairs.ends)), [k for k in (VALID, TEST) if not (parts == k).any()]
        return np.where((parts == TRAIN) & np.isin(drawn, lacking), drawn, parts)

    def divided(self, pairs: Pairs, parts: np.ndarray, report: Callable[[str], None]) -> dict[str, Pairs]:
        """A held-out edge that an earlier part has too, as it is or reversed, counts as that part's.

        So the training pairs never depend on the held-out ones. A node's link to itself is in no part.
        """
        is_link = self.is_bipartite | (pairs.ends[:, 0] != pairs.ends[:, 1])
        splits = {part: pairs.only((parts == k) & is_link) for k, part in enumerate(PARTS)}
        for earlier, later in (("train", ("valid", "test")), ("valid", ("test",))):
            known, count = self.true_keys(splits[earlier]), 0
            for part in later:
                is_known = is_among(self.keys(splits[part].ends), known) & self._is_true(splits[part])
                splits[part], count = splits[part].only(~is_known), count + int(is_known.sum())
            if count:
                held_out, name = ("held-out", "training") if earlier == "train" else ("test", "validation")
                report(
                    f"{count:,} {held_out} edges repeat or reverse a {name} edge. Such edges belong to one split, so "
                    f"they are not scored as {held_out} edges."
                )
        return splits

    def without_repeats(self, splits: Mapping[str, Pairs], *, is_symmetric: bool) -> dict[str, Pairs]:
        """Each link once, where it first occurs. Every rating stays."""
        if self.is_rated:
            return dict(splits)
        distinct = {}
        for part, pairs in splits.items():
            keys = pair_keys(pairs.ends[:, 0], pairs.ends[:, 1], is_bipartite=not is_symmetric)
            distinct[part] = pairs.only(np.sort(np.unique(keys, return_index=True)[1]))
        return distinct


def joined(splits: Mapping[str, Pairs]) -> tuple[Pairs, np.ndarray]:
    """All pairs in one list, and each one's part. Pairs without values are links."""
    every = [splits.get(part, NO_PAIRS) for part in PARTS]
    values = [np.ones(len(pairs), np.float32) if pairs.values is None else pairs.values for pairs in every]
    has_values = any(pairs.values is not None for pairs in every)
    pairs = Pairs(np.concatenate([one.ends for one in every]), np.concatenate(values) if has_values else None)
    return pairs, np.array([TRAIN, VALID, TEST], np.int8).repeat([len(one) for one in every])
