"""When Triton's kernels are trusted. The kernel here is plain Python, and the GPU is the stand-in."""

import sys
import threading
import warnings
from unittest import mock

import pytest
import torch

from scalegnn.errors import ScaleGNNWarning
from scalegnn.kernels import ledger, tensor_products, triton_support, triton_verdicts
from scalegnn.kernels.triton_support import Kernel, declared_kernels, verdicts
from tests.simulated import Simulation, triton_launches

pytestmark = pytest.mark.filterwarnings("error::scalegnn.errors.ScaleGNNWarning")
GPU = torch.device("cuda", 0)


def twin(x):
    return 2 * x


def examples():
    return [(torch.ones(2),), (torch.ones(3),)]


def new_process():
    triton_support._verdicts.clear()


@pytest.fixture
def _bare_gpu(monkeypatch):
    """The stand-in, without what it does for Triton."""
    monkeypatch.delenv("SCALEGNN_TRITON", raising=False)
    monkeypatch.setattr(triton_launches, "install", lambda gpu, stack: None)
    monkeypatch.setattr(triton_support, "_verdicts", {})
    monkeypatch.setattr(triton_support, "_obstacles", {})
    with Simulation():
        yield


@pytest.fixture
def kernel(_bare_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", mock.Mock(__version__="3.6.0"))
    kernel = Kernel("scalegnn.kernels.triton_products:double", twin, examples)
    vars(kernel)["launcher"] = mock.Mock(side_effect=lambda x: x + x)
    return kernel


def call(kernel, size=5):
    assert kernel(torch.ones(size, device=GPU)).tolist() == [2] * size


def product():
    indptr, x = torch.arange(2, device=GPU), torch.full((1, 1), 3.0, device=GPU)
    assert tensor_products.spmm(indptr, indptr[:1], x[0], x).tolist() == [[9]]


@pytest.mark.usefixtures("_bare_gpu")
def test_a_missing_triton_is_named_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(ScaleGNNWarning, match="Triton is not installed.*slower.*Install"):
        product()
    product()
    assert verdicts("cuda") == dict.fromkeys(declared_kernels(), "Triton is not installed")


@pytest.mark.usefixtures("_bare_gpu")
def test_there_is_no_warning_when_triton_is_turned_off(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("SCALEGNN_TRITON", "0")
    product()


def test_a_missing_compiler_is_not_held_against_a_kernel(kernel):
    driver = sys.modules["triton"].runtime.driver.active
    driver.get_current_target.side_effect = RuntimeError("Failed to find C compiler")
    with pytest.warns(ScaleGNNWarning, match="Failed to find C compiler.*gcc"):
        call(kernel)
    driver.get_current_target.side_effect = None
    triton_support._obstacles.clear()
    assert kernel.verdict(GPU) is None


def test_a_kernel_is_checked_once(kernel):
    call(kernel)
    call(kernel)
    new_process()
    call(kernel)
    assert kernel.launcher.call_count == len(examples()) + 3


@pytest.mark.parametrize("change", ["gpu", "torch", "triton", "source", "damaged file"])
def test_a_change_brings_another_check(change, kernel, monkeypatch, tmp_path):
    source = tmp_path / "kernel.py"
    source.write_text("one")
    monkeypatch.setattr(triton_verdicts, "find_spec", lambda name: mock.Mock(origin=source))
    kernel.verdict(GPU)
    new_process()
    if change == "gpu":
        torch.cuda.get_device_properties(GPU).name = "Another GPU"
    elif change == "source":
        source.write_text("another")
    elif change == "damaged file":
        kernel._file(GPU).write_text("{")
    else:
        monkeypatch.setattr(sys.modules[change], "__version__", "9.9.9")
    assert kernel.verdict(GPU) is None
    assert kernel.launcher.call_count == 2 * len(examples())


def test_a_cache_that_cannot_be_written_stops_nothing(kernel, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SCALEGNN_HOME", str(tmp_path / "file"))
    call(kernel)
    assert kernel.verdict(GPU) is None


def wrong_on_the_last_example(x):
    return x * len(x)


def never_compiles(x):
    raise RuntimeError("PassManager::run failed")


def compiles_only_for_the_examples(x):
    return never_compiles(x) if len(x) > 3 else x + x


@pytest.mark.parametrize(
    ("launcher", "reason"),
    [
        (wrong_on_the_last_example, "disagrees"),
        (never_compiles, "PassManager"),
        (compiles_only_for_the_examples, "PassManager"),
    ],
)
def test_a_kernel_that_fails_is_replaced_in_this_process_and_in_later_ones(launcher, reason, kernel):
    kernel.launcher.side_effect = launcher
    message = rf"(?s)'double' failed.*Please report.*Simulated GPU \(sm_90\), torch .*, Triton 3.6.0.*{reason}"
    with pytest.warns(ScaleGNNWarning, match=message):
        call(kernel)
    kernel.launcher.reset_mock()
    call(kernel)
    new_process()
    with pytest.warns(ScaleGNNWarning, match=message):
        call(kernel)
    assert reason in kernel.verdict(GPU)
    kernel.launcher.assert_not_called()

    kernel.launcher.side_effect = twin
    assert kernel.verdict(GPU, again=True) is None
    new_process()
    assert kernel.verdict(GPU) is None


@pytest.mark.parametrize("checked_before", [False, True])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("Triton Error [CUDA]: out of memory")])
def test_a_lack_of_memory_is_no_verdict(error, checked_before, kernel):
    if checked_before:
        call(kernel)
    kernel.launcher.side_effect = error
    with pytest.raises(type(error)):
        call(kernel)
    kernel.launcher.side_effect = twin
    assert kernel.verdict(GPU) is None


def test_a_full_disk_is_not_remembered(kernel):
    kernel.launcher.side_effect = OSError("No space left on device")
    with pytest.warns(ScaleGNNWarning, match="No space left"):
        call(kernel)
    kernel.launcher.side_effect = twin
    new_process()
    assert kernel.verdict(GPU) is None


def test_bad_arguments_are_not_held_against_a_kernel(kernel):
    with pytest.raises(TypeError):
        kernel(torch.ones(2, device=GPU), 7)
    assert kernel.verdict(GPU) is None


def test_a_second_thread_waits_for_the_check_that_the_first_has_begun(kernel):
    second = threading.Thread(target=call, args=(kernel,))

    def wrong(x):
        if second.ident is None:
            second.start()
            second.join(0.2)
        return x

    kernel.launcher.side_effect = wrong
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(kernel)
        second.join()
    assert len(caught) == kernel.launcher.call_count == 1


def test_the_check_is_outside_autocast_and_the_ledger(kernel):
    def launcher(x):
        ledger.record("dense", 5)
        return (x[:, None] @ x.new_full((1, 1), 2))[:, 0]

    kernel.launcher.side_effect = launcher
    with ledger.counting(counted := ledger.Ledger()), torch.autocast("cuda", torch.bfloat16):
        assert kernel.verdict(GPU) is None
        assert torch.is_autocast_enabled("cuda")
    assert not counted.counts
