"""The sampling kernels leave out given entries, on the host and on a device."""

import numpy as np
import pytest
import torch

from scalegnn.kernels.priority import repeated_entries, sample_by_id, sample_by_weight
from scalegnn.kernels.sample import offsets_of, sample_rows

NODES = 300


def case(seed, share):
    """A matrix without repeated entries, the entries to leave out, and the matrix that lacks them."""
    random = np.random.default_rng(seed)
    degrees = random.choice([0, 1, 2, 5, 9, 40, 250], NODES)
    indptr = offsets_of(degrees)
    indices = np.concatenate([random.permutation(NODES)[:degree] for degree in degrees]).astype(np.int32)
    is_kept = random.random(len(indices)) >= share
    return indptr, indices, np.flatnonzero(~is_kept), offsets_of(is_kept)[indptr], np.flatnonzero(is_kept)


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("share", [0, 0.002, 0.4, 1])
@pytest.mark.parametrize("fanout", [-1, 1, 5, 30])
def test_the_choices_are_those_of_a_matrix_without_the_entries(fanout, share):
    indptr, indices, excluded, small, kept = case(fanout + 1, share)
    rows, repeats = np.random.default_rng(0).permutation(NODES)[:200], repeated_entries(indptr, indices)
    for kernel, arrays, without in (
        (sample_rows, (indptr, rows), (small, rows)),
        (sample_by_id, (indptr, indices, repeats, rows), (small, indices[kept], repeats, rows)),
    ):
        offsets, positions, degrees = kernel(*without, fanout, 7)
        expected = offsets, kept[positions], degrees
        assert_same(kernel(*arrays, fanout, 7, excluded=excluded), expected)
        assert_same(kernel(*map(torch.tensor, arrays), fanout, 7, excluded=torch.tensor(excluded)), expected)


@pytest.mark.parametrize("fanout", [-1, 1, 5])
def test_by_weight_an_excluded_entry_is_as_one_that_is_never_drawn(fanout):
    indptr, indices, excluded, small, kept = case(0, 0.4)
    weights, rows = np.random.default_rng(0).uniform(0.1, 2, len(indices)).astype(np.float32), np.arange(NODES)
    offsets, positions, degrees, probabilities = sample_by_weight(indptr, weights, rows, fanout, 7, excluded=excluded)
    assert_same((offsets, degrees), sample_rows(small, rows, fanout, 7)[::2])
    if fanout < 0:
        assert_same([positions], [kept])
        return
    weights[excluded] = 0
    long = np.repeat(degrees > fanout, np.diff(offsets))
    _, expected, _, their_probabilities = sample_by_weight(indptr, weights, rows[degrees > fanout], fanout, 7)
    assert_same((positions[long], probabilities[long]), (expected, their_probabilities))
    assert not np.isin(positions, excluded).any()
