import os

import numpy as np
import pytest
import torch

from scalegnn.kernels import buffers
from scalegnn.kernels.threads import run_parallel
from tests.processes import python


@pytest.mark.parametrize("holder", [lambda a: a, lambda a: a[3:][1:], lambda a: torch.from_numpy(a)[5].detach()])
def test_a_buffer_is_reused_only_once_nothing_can_see_it(holder):
    buffers.release()
    first = buffers.empty(1000, 500)
    address, held = first.ctypes.data, holder(first)
    del first
    second = buffers.empty(1000, 500)
    assert second.ctypes.data != address
    del held
    assert buffers.empty(1000, 490).ctypes.data == address


def test_growing_requests_do_not_pile_up():
    buffers.release()
    for rows in range(1000, 4000, 50):
        buffers.empty(rows, 500)
    assert len(buffers._idle) == 1


def visit(count):
    visits = np.zeros(count, int)

    def mark(start, stop):
        visits[start:stop] += 1

    run_parallel(mark, count, work=1 << 30)
    return visits


def test_every_item_is_visited_once_and_errors_surface():
    torch.set_num_threads(4)
    assert (visit(1001) == 1).all()
    with pytest.raises(ZeroDivisionError):
        run_parallel(lambda start, stop: 1 / (100 - stop), 100, work=1 << 30)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_pool_works_in_a_forked_child():
    torch.set_num_threads(2)
    visit(100)
    if (child := os.fork()) == 0:
        os._exit(int(not (visit(100) == 1).all()))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("settings", "floats"),
    [
        ({"NUMBA_ENABLE_AVX": "0"}, 0),
        ({"NUMBA_CPU_NAME": "generic"}, 0),
        ({"NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,-avx512f"}, 8),
    ],
)
@pytest.mark.cold
def test_kernels_use_no_instructions_that_numba_is_told_to_avoid(settings, floats):
    """LLVM would end the process when it met one."""
    code = "from scalegnn.kernels import simd, simd_bf16; print(simd.REGISTER_FLOATS, simd_bf16.HAS_FAST_BF16)"
    assert python("-c", code, env=settings).stdout.split() == [str(floats), "False"]
