"""The kernels for devices. `test_triton.py` runs this file again, with Triton's in place of plain torch."""

import os
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from scalegnn.kernels import activation, attention, tensor_attention, tensor_dropout, tensor_padding, tensor_products
from scalegnn.kernels.attention import repeat_for_heads
from scalegnn.kernels.csr import append_to_rows
from scalegnn.kernels.induce import induce
from scalegnn.kernels.priority import repeated_entries, sample_by_id
from scalegnn.kernels.sample import offsets_of, relabel, sample_rows
from scalegnn.kernels.triton_support import verdicts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = pytest.mark.filterwarnings("error:The Triton kernel")  # or its twin would pass these in its place
quick = settings(max_examples=12 if INTERPRETED else 40)


def matrix(seed, rows=40, longest=90):
    random = np.random.default_rng(seed)
    indptr = offsets_of((random.random(rows) ** 3 * longest).astype(np.int64))
    return random, indptr, random.integers(rows, size=indptr[-1], dtype=np.int32)


def assert_twins_agree(function, *arguments):
    moved = [torch.tensor(one, device=DEVICE) if isinstance(one, np.ndarray) else one for one in arguments]
    for ours, theirs in zip(function(*moved), function(*arguments), strict=True):
        np.testing.assert_array_equal(ours.cpu().numpy(), theirs)


def test_triton_runs_where_it_should():
    assert set(verdicts("cpu").values()) == {None if INTERPRETED else "Triton does not run on cpu"}


@quick
@given(st.integers(0, 999), st.integers(0, 2**63 - 1))
@pytest.mark.parametrize("fanout", [-1, 1, 5, 16, 30, 70])
def test_sampling_draws_what_numba_does(fanout, seed, key):
    random, indptr, indices = matrix(seed)
    rows = random.integers(40, size=seed % 50, dtype=np.int32)
    assert_twins_agree(sample_rows, indptr, rows, fanout, key)
    assert_twins_agree(sample_rows, indptr, rows, fanout, key, rows + 7)  # int32 names
    assert_twins_agree(sample_by_id, indptr, indices, repeated_entries(indptr, indices), rows, fanout, key)


@quick
@given(st.integers(0, 999))
def test_index_kernels_agree_with_numbas(seed):
    random, indptr, indices = matrix(seed, longest=seed % 20)
    nodes = random.permutation(40)[: seed % 41]
    assert_twins_agree(relabel, nodes, indices, 40)
    assert_twins_agree(induce, indptr, indices, nodes)
    assert_twins_agree(repeat_for_heads, indptr, indices, 3, 40)
    values, scale = random.random(len(indices) * (seed % 2), np.float32), random.random(40, np.float32)
    assert_twins_agree(append_to_rows, indptr, indices, values, scale, np.arange(40), scale / 2)


@quick
@given(st.integers(0, 999), st.integers(1, 200), st.sampled_from([0, 9, 200]))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
def test_products_agree_with_a_dense_matrix(dtype, seed, width, longest):
    random, indptr, indices = matrix(seed, rows=11, longest=longest)
    values, x = (
        torch.from_numpy(random.random(len(indices), np.float32)),
        torch.from_numpy(random.normal(0, 9, (11, width))),
    )
    x, rows = x.to(dtype), torch.from_numpy(np.repeat(np.arange(11), np.diff(indptr)))
    dense = torch.zeros(11, 11).index_put((rows, torch.from_numpy(indices)), values, accumulate=True)
    pattern = [torch.from_numpy(array).to(DEVICE) for array in (indptr, indices)]
    there, weights, wide = x.to(DEVICE), values.to(DEVICE), x.float()
    for ours, theirs in [
        (tensor_products.spmm(*pattern, weights, there), dense @ wide),
        (tensor_products.spread(*pattern, weights, there, 11), dense.t() @ wide),
        (tensor_products.sddmm(*pattern, there, there), (wide @ wide.t())[rows, indices]),
        (tensor_products.spmm(*pattern, weights, there, torch.float16).float().div(400), dense @ wide / 400),
    ]:
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("fanout", [1, 15, 64])
@pytest.mark.parametrize("leaves_out", [False, True])
def test_labor_draws_from_hubs_what_numba_does(fanout, leaves_out):
    random, indptr = np.random.default_rng(fanout), offsets_of(np.array([128, 129, 0, 3000, 257, 70] + [1] * 900))
    indices, rows = random.integers(906, size=indptr[-1], dtype=np.int32), np.array([3, 0, 1, 2, 4, 5, 3, 9])
    excluded = np.sort(random.choice(indptr[6], 200, replace=False)) if leaves_out else None
    assert_twins_agree(
        lambda *arrays: sample_by_id(*arrays[:-1], fanout, 2**62 + 1, excluded=arrays[-1]),
        *(indptr, indices, repeated_entries(indptr, indices), rows, excluded),
    )


@pytest.mark.parametrize("sample", [sample_rows, sample_by_id])
@pytest.mark.parametrize(("spare_edges", "spare_sources"), [(0, 1), (40, 30), (-1, 30), (-25, 30), (40, 0), (40, -9)])
def test_a_padded_block_holds_the_whole_one_or_says_that_it_does_not(sample, spare_edges, spare_sources):
    _, indptr, indices = matrix(3, longest=300)
    arrays, seeds = (
        [indptr, indices, repeated_entries(indptr, indices)][: 1 if sample is sample_rows else 3],
        np.arange(9),
    )
    offsets, positions, _ = sample(*arrays, seeds, 5, 11)
    distinct, numbers = relabel(seeds, indices[positions], 40)

    *arrays, indices, targets, key, real = (
        torch.tensor(one, device=DEVICE) for one in (*arrays, indices, np.r_[seeds, 0, 0, 0], 11, 9)
    )
    chosen = sample(*arrays, targets, 5, key, padded=(real, len(positions) + spare_edges))
    ends, _, ids, _, real = tensor_padding.pad_edges(*chosen, indices, real)
    sources, columns, _, real = tensor_padding.relabel_padded(
        targets, ids, ends, real, 40, len(distinct) + spare_sources
    )
    assert (ends[0], ends[-1], ends.diff().min() >= 0) == (0, len(columns), True)
    assert 0 <= columns.min() <= columns.max() < len(sources)
    assert 0 <= sources.min() <= sources.max() < 40
    assert real == (len(distinct) if spare_edges >= 0 < spare_sources else -1)
    for ours, theirs in [(ends, offsets), (columns, numbers), (sources, distinct)] if real >= 0 else []:
        assert ours[: len(theirs)].tolist() == theirs.tolist()


@quick
@given(st.integers(0, 999))
def test_attention_and_dropout_agree_with_numbas(seed):
    random, indptr, indices = matrix(seed)
    source, target, entry, grad = (random.standard_normal(n, np.float32) for n in (40, 40, len(indices), len(indices)))
    attention.softmax(held := (indptr, indices, np.empty_like(entry)), (source, target, entry), 0.2)
    rows = np.repeat(np.arange(40), np.diff(indptr))
    *scores, alpha, there = (
        torch.tensor(one, device=DEVICE) for one in (rows, indices, source, target, entry, held[2], grad)
    )
    torch.testing.assert_close(tensor_attention.attend(*scores, None, 0.2), alpha)
    expected = attention.softmax_backward(held, (source, target, entry), 0.2, grad)
    for ours, theirs in zip(tensor_attention.attend_backward(*scores, alpha, there, 0.2), expected, strict=True):
        np.testing.assert_allclose(ours.cpu(), theirs, atol=1e-5)

    x, mask = random.standard_normal((33, 1 + seed % 150), np.float32), activation.dropout_mask(seed / 1000, seed << 50)
    activation.relu_dropout(x, np.zeros_like(x[0]), mask, dropped := np.empty_like(x))
    x, key = torch.tensor(x, device=DEVICE), torch.tensor(mask.key, device=DEVICE)
    np.testing.assert_allclose(tensor_dropout.drop(x, x, key, int(mask.least), float(mask.gain)).cpu(), dropped, 1e-6)


def test_plain_products_work_in_chunks(monkeypatch):
    _, indptr, indices = matrix(0)
    arguments = torch.from_numpy(indptr), torch.from_numpy(indices), torch.rand(len(indices)), torch.randn(40, 8)
    whole = tensor_products.spmm(*arguments)
    monkeypatch.setattr(tensor_products, "_CHUNK_ELEMENTS", 50)
    torch.testing.assert_close(tensor_products.spmm(*arguments), whole)


def with_hubs(degrees, width=5):
    random, indptr = np.random.default_rng(0), offsets_of(np.array(degrees))
    arrays = indptr, random.integers(len(degrees), size=indptr[-1]), random.random(indptr[-1], np.float32)
    return [torch.tensor(one, device=DEVICE) for one in (*arrays, random.random((len(degrees), width), np.float32))]


@pytest.mark.parametrize(
    ("degrees", "width"),
    [
        ([513], 5),
        ([512, 512, 1024, 0, 0, 1, 1023], 5),
        ([511, 514, 0, 600], 130),
        ([0] * 127 + [700, 700] + [1] * 130 + [9000], 5),
    ],
)
def test_hubs_are_summed_whole_wherever_their_pieces_meet(degrees, width):
    indptr, indices, values, x = with_hubs(degrees, width)
    rows = torch.repeat_interleave(torch.tensor(degrees, device=DEVICE))
    dense = x.new_zeros(len(x), len(x)).double().index_put((rows, indices), values.double(), accumulate=True)
    for ours, theirs in [
        (tensor_products.spmm(indptr, indices, values, x), dense @ x.double()),
        (tensor_products.spread(indptr, indices, values, x, len(x)), dense.t() @ x.double()),
    ]:
        torch.testing.assert_close(ours.double(), theirs, rtol=1e-4, atol=1e-4)


if INTERPRETED:
    from triton.runtime.interpreter import interpreter_builder

    def count_loads(array, monkeypatch):
        """How many of its elements each program loads, by the program's place in its grid."""
        walked, load = Counter(), interpreter_builder.create_masked_load

        def counting_load(pointers, mask, *others, **keywords):
            places = (pointers.data.astype(np.int64) - array.data_ptr()) // array.itemsize
            walked[interpreter_builder.grid_idx] += np.sum((places >= 0) & (places < len(array)) & mask.data)
            return load(pointers, mask, *others, **keywords)

        monkeypatch.setattr(interpreter_builder, "create_masked_load", counting_load)
        return walked

    @pytest.mark.parametrize("name", ["spmm", "spread"])
    @pytest.mark.parametrize("other_rows", [1, 400])
    def test_no_program_walks_all_of_a_hub(name, other_rows, monkeypatch):
        indptr, indices, values, x = with_hubs([1] * other_rows + [4000])
        verdicts("cpu")
        walked = count_loads(values, monkeypatch)
        getattr(tensor_products, name)(indptr, indices, values, x, torch.float32 if name == "spmm" else len(x))
        assert walked.total() == len(values)
        assert max(walked.values()) < 1024

    def test_no_program_ranks_all_of_a_hub(monkeypatch):
        indptr, indices, _, _ = with_hubs([1, 6000])
        repeats = torch.zeros(len(indices) // 8 + 1, dtype=torch.uint8)
        verdicts("cpu")
        walked = count_loads(indices, monkeypatch)
        sample_by_id(indptr, indices, repeats, torch.arange(2), 5, 0)
        assert walked.total() == len(indices)
        assert max(walked.values()) < 1200

    def test_a_product_is_the_same_in_whichever_order_its_programs_run(monkeypatch):
        operands = with_hubs([3, 2000, 0, 3000], width=130)
        expected, set_place = tensor_products.spmm(*operands), interpreter_builder.set_grid_idx

        def backwards(x, y, z):
            set_place(interpreter_builder.grid_dim[0] - 1 - x, y, z)

        monkeypatch.setattr(interpreter_builder, "set_grid_idx", backwards)
        assert torch.equal(tensor_products.spmm(*operands), expected)
        monkeypatch.setattr("scalegnn.kernels.triton_products._KEPT_COUNTERS", 1)
        assert torch.equal(tensor_products.spmm(*operands), expected)
