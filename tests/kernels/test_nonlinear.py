"""The maximum over neighbours and GINE's sum, against references that make every message."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from scalegnn.kernels import tensor_products, threads
from scalegnn.kernels.csr import NO_VALUES
from scalegnn.sparse.matrix import Matrix
from scalegnn.sparse.nonlinear import largest, rectified_sum
from tests.simulated import Simulation

seeds, sizes, widths = st.integers(0, 2**32 - 1), st.integers(1, 90), st.sampled_from([1, 3, 16, 47])
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a cuda device")
everywhere = pytest.mark.parametrize("where", ["host", "simulated", pytest.param("cuda", marks=needs_cuda)])


@pytest.fixture(autouse=True)
def _in_threads_and_chunks(monkeypatch):
    monkeypatch.setattr(threads, "_LEAST_WORK", 1)
    monkeypatch.setattr(tensor_products, "_CHUNK_ELEMENTS", 2000)
    torch.set_num_threads(3)


def random_rows(rng, rows, columns, longest):
    """The columns of each row's entries. Some rows are empty, and some hold a column twice."""
    return [rng.integers(columns, size=count) for count in rng.integers(longest + 1, size=rows)]


def quarters(rng, *shape):
    """So few values that ties and exact zeros are common, and sums of their products are not rounded."""
    return torch.tensor(rng.integers(-6, 7, shape) / 4, dtype=torch.float32, requires_grad=True)


def computed(where, function, rows, inputs, upstream):
    """The result, and then the gradients. On a device it runs under autocast, which must change neither."""
    arrays = np.cumsum([0, *map(len, rows)]), np.concatenate(rows).astype(np.int32)
    device = "cpu" if where == "host" else "cuda"
    with Simulation() if where == "simulated" else nullcontext():
        arrays = arrays if where == "host" else [torch.from_numpy(one).to(device) for one in arrays]
        inputs = [one.detach().to(device).requires_grad_(one.requires_grad) for one in inputs]
        with torch.autocast("cuda", torch.bfloat16) if device == "cuda" else nullcontext():
            out = function(Matrix(*arrays, NO_VALUES, len(inputs[0])), *inputs)
        gradients = torch.autograd.grad(out, [one for one in inputs if one.requires_grad], upstream.to(device))
        return [one.detach().cpu() for one in (out, *gradients)]


@everywhere
@given(seeds, sizes, sizes, widths, st.integers(0, 8))
@example(0, 5, 5, 3, 0)
@example(0, 1, 2, 3, 8)
def test_largest_is_each_rows_maximum_and_ties_share_its_gradient(where, seed, count, columns, width, longest):
    rng = np.random.default_rng(seed)
    rows, x = random_rows(rng, count, columns, longest), quarters(rng, columns, width)
    upstream = quarters(rng, count, width).detach()
    expected = torch.stack([x[row].amax(0) if len(row) else 0 * x[0] for row in rows])
    gradients = torch.autograd.grad(expected, x, upstream)
    torch.testing.assert_close(computed(where, largest, rows, [x], upstream), [expected, *gradients])


@everywhere
@given(seeds, sizes, sizes, widths, st.integers(0, 8), st.integers(1, 4))
@example(0, 5, 5, 3, 0, 2)
def test_rectified_sum_adds_up_gines_messages(where, seed, count, columns, width, longest, edge_width):
    rng = np.random.default_rng(seed)
    rows, x = random_rows(rng, count, columns, longest), quarters(rng, columns, width)
    sources, upstream = np.concatenate(rows), quarters(rng, count, width).detach()
    features = quarters(rng, len(sources), edge_width).detach() * (1 + 2**-10)  # which bf16 would round
    weight, bias = quarters(rng, edge_width, width), quarters(rng, width)
    messages = (x[sources] + features @ weight + bias).relu()
    expected = torch.stack([part.sum(0) for part in messages.split([len(row) for row in rows])])
    gradients = torch.autograd.grad(expected, (x, weight, bias), upstream)
    found = computed(where, rectified_sum, rows, [x, features, weight, bias], upstream)
    torch.testing.assert_close(found, [expected, *gradients])


@everywhere
def test_neither_hides_a_nan_or_an_infinity(where):
    rows = [np.array(row) for row in ([0, 1], [1, 0], [2], [2, 1], [3, 1])]
    x, upstream = torch.tensor([[torch.nan], [1], [-torch.inf], [torch.inf]], requires_grad=True), torch.ones(5, 1)
    no_term = torch.zeros(9, 1), torch.zeros(1, 1), torch.zeros(1)
    for function, others, expected in (
        (largest, (), [torch.nan, torch.nan, -torch.inf, 1, torch.inf]),
        (rectified_sum, no_term, [torch.nan, torch.nan, 0, 1, torch.inf]),
    ):
        out = computed(where, function, rows, [x, *others], upstream)[0]
        torch.testing.assert_close(out[:, 0], torch.tensor(expected), equal_nan=True)
