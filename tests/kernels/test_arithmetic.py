import weakref

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch_geometric.utils import softmax

from scalegnn.kernels import csr, matmul, products, threads
from scalegnn.kernels.simd_bf16 import HAS_FAST_BF16
from scalegnn.sparse.attention import attend
from scalegnn.sparse.dense import dense
from scalegnn.sparse.matrix import Matrix, multiply
from scalegnn.sparse.row_products import row_products

seeds = st.integers(0, 2**32 - 1)


@pytest.fixture(autouse=True)
def _always_threaded(monkeypatch):
    monkeypatch.setattr(threads, "_LEAST_WORK", 1)
    torch.set_num_threads(3)


def random_matrix(rng, rows, columns):
    indptr = np.concatenate([[0], np.cumsum(rng.integers(0, 9, rows))])
    indices = rng.integers(0, columns, indptr[-1]).astype(np.int32)
    return Matrix(indptr, indices, rng.normal(size=len(indices)).astype(np.float32), columns)


def assert_same_gradients(ours, theirs, inputs, **tolerance):
    upstream = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs, **tolerance)
    expected = torch.autograd.grad(theirs, inputs, upstream)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, upstream), expected, **tolerance)


@given(seeds, st.integers(1, 60), st.integers(1, 60), st.sampled_from([1, 15, 16, 47, 64, 65, 128, 129, 256, 300]))
def test_multiply_equals_a_dense_product(seed, rows, columns, width):
    matrix = random_matrix(np.random.default_rng(seed), rows, columns)
    x, values = torch.randn(columns, width, requires_grad=True), torch.tensor(matrix.values, requires_grad=True)
    places = torch.from_numpy(csr.row_of_entries(matrix.indptr)), torch.from_numpy(matrix.indices).long()
    full = torch.zeros(rows, columns).index_put(places, values, accumulate=True)
    assert_same_gradients(multiply(matrix, x), full.detach() @ x, [x], atol=1e-4, rtol=1e-4)
    assert_same_gradients(multiply(matrix, x, values), full @ x, [x, values], atol=1e-4, rtol=1e-4)


@given(seeds, st.integers(1, 40), st.integers(1, 40))
def test_attention_equals_pygs_softmax(seed, rows, columns):
    matrix = random_matrix(np.random.default_rng(seed), rows, columns)
    scores = [(30 * torch.randn(n)).requires_grad_() for n in (columns, rows, len(matrix.indices))]
    row = torch.from_numpy(csr.row_of_entries(matrix.indptr))
    logits = scores[0][torch.from_numpy(matrix.indices).long()] + scores[1][row] + scores[2]
    expected = softmax(torch.nn.functional.leaky_relu(logits, 0.2), row, num_nodes=rows)
    assert_same_gradients(attend(matrix, *scores, 0.2), expected, scores, atol=1e-4, rtol=1e-4)


def by_heads(x, weight, bias):
    return torch.einsum("nhi,hoi->nho", x.unflatten(1, (len(weight), -1)), weight).flatten(1) + bias


@pytest.mark.parametrize("own_matmul", [True, False])
@given(
    st.integers(1, 1500), st.integers(1, 3), st.integers(1, 150), st.integers(1, 150), st.sampled_from([None, 0, 0.3])
)
@example(2100, 1, 200, 256, 0.3)  # the reference's input layer, in two groups of rows
@example(130, 1, 512, 64, None)
def test_dense_equals_torch(own_matmul, rows, heads, inputs, outputs, dropout):
    shapes = [(rows, heads * inputs), (heads, outputs, inputs), (heads * outputs,)]
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in shapes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "suits", lambda *shape: own_matmul)
        ours = dense(x, weight if heads > 1 else weight[0], bias, relu=dropout is not None, dropout=dropout or 0)
    expected = by_heads(x, weight, bias)
    if dropout is not None:
        assert not (ours[expected < -1e-3] != 0).any()
        assert dropout or (ours[expected > 1e-3] > 0).all()
        expected = expected * (ours > 0) / (1 - dropout)
    assert_same_gradients(ours, expected, [x, weight, bias], atol=1e-3, rtol=1e-4)


@pytest.mark.skipif(not HAS_FAST_BF16, reason="This CPU's kernels compute in float32 whatever the precision.")
@given(st.integers(64, 400), st.integers(1, 3), st.integers(16, 260), st.integers(4, 150), st.sampled_from([0, 0.5]))
@example(130, 1, 200, 256, 0.5)
def test_dense_in_bf16_rounds_its_factors_and_nothing_else(rows, heads, inputs, outputs, dropout):
    shapes = [(rows, heads * inputs), (heads, outputs, inputs), (heads * outputs,)]
    x, weight, bias = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    with torch.autocast("cpu"):
        ours = dense(x, weight, bias, relu=True, dropout=dropout)
    rounded = [one.detach().bfloat16().float().requires_grad_() for one in (x, weight)]
    expected, upstream = (
        by_heads(*rounded, bias) * (ours > 0) / (1 - dropout),
        torch.randn_like(ours).bfloat16().float(),
    )
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-4)
    gradients = torch.autograd.grad(expected, [*rounded, bias], upstream)
    torch.testing.assert_close(torch.autograd.grad(ours, leaves, upstream), gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("rows", [10, 100])
@pytest.mark.parametrize("shape", [(), (1,), (1, 20)])
def test_dense_broadcasts_a_bias_as_torch_does(rows, shape):
    x, weight, bias = leaves = [torch.randn(one, requires_grad=True) for one in [(rows, 32), (20, 32), shape]]
    expected = torch.nn.functional.linear(x, weight, bias)
    assert_same_gradients(dense(x, weight, bias), expected, leaves, atol=1e-3, rtol=1e-4)


def test_the_output_of_dense_is_freed_before_the_backward_pass():
    weight = torch.randn(64, 32, requires_grad=True)
    out = dense(torch.randn(100, 32), weight, relu=True)
    loss, storage = out.sum(), weakref.ref(out.untyped_storage())
    del out
    assert (storage() is None) == matmul.suits(100, 32, 64)
    loss.backward()


@pytest.mark.parametrize("weight", [None, torch.eye(128)])
def test_dropout_is_independent_seeded_and_the_same_on_any_threads(weight):
    def mask(seed, thread_count):
        torch.manual_seed(seed)
        torch.set_num_threads(thread_count)
        return (dense(torch.ones(4000, 128), weight, relu=True, dropout=0.3) > 0).float()

    kept = mask(0, 1)
    assert torch.equal(kept, mask(0, 4))
    assert kept.mean() == pytest.approx(0.7, abs=0.003)
    assert (kept * mask(1, 1)).mean() == pytest.approx(0.49, abs=0.003)
    assert (kept[1:] * kept[:-1]).mean() == pytest.approx(0.49, abs=0.003)
    assert (torch.corrcoef(kept.T) - torch.eye(128)).abs().max() < 0.08


def test_nan_is_not_hidden_by_relu():
    x = torch.full((100, 32), torch.nan)
    assert dense(x, torch.eye(32), relu=True).isnan().all()
    assert dense(x, None, relu=True).isnan().all()


@given(seeds, st.integers(0, 200), st.integers(1, 30))
def test_group_is_a_stable_sort(seed, count, limit):
    keys = np.random.default_rng(seed).integers(0, limit, count)
    offsets, order = csr.group(keys, limit)
    assert np.array_equal(order, np.argsort(keys, kind="stable"))
    assert np.array_equal(np.diff(offsets), np.bincount(keys, minlength=limit))


@given(seeds, st.integers(1, 40), st.integers(0, 70))
def test_gather_and_row_sums(seed, rows, width):
    rng = np.random.default_rng(seed)
    matrix, x = random_matrix(rng, rows, rows), rng.normal(size=(rows, width)).astype(np.float32)
    out = np.empty((len(matrix.indices), width), np.float32)
    products.gather(x, matrix.indices, out)
    assert np.array_equal(out, x[matrix.indices])
    expected = scipy.sparse.csr_array((matrix.values, matrix.indices, matrix.indptr), (rows, rows)).sum(1)
    np.testing.assert_allclose(csr.row_sums(matrix.indptr, matrix.indices, matrix.values, None)[0], expected, atol=1e-5)


def test_dropout_alone_keeps_signs_and_its_mask_in_the_gradient():
    x = torch.randn(300, 70, requires_grad=True)
    out = dense(x, None, dropout=0.25)
    out.sum().backward()
    assert (out == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(x.grad, (out != 0) / 0.75)
    torch.testing.assert_close(out, x * x.grad)


@given(seeds, st.integers(0, 60), st.sampled_from([1, 7, 128, 129, 300]))
def test_products_of_rows_and_their_gradient_are_torchs(seed, pairs, width):
    torch.manual_seed(seed)
    x, (ones, others), grad = torch.randn(9, width), torch.randint(9, (2, pairs)), torch.randn(pairs, width)
    ours, theirs = row_products(x.requires_grad_(), ones, others), x[ones] * x[others]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, x, grad), torch.autograd.grad(theirs, x, grad))
