"""Triton's kernels without a GPU: in its interpreter, and through its compiler."""

import importlib.util
import os
from pathlib import Path

import pytest

from tests.processes import python

# CI sets the variable, so that a missing package fails there.
pytestmark = pytest.mark.skipif(
    not os.environ.get("SCALEGNN_TEST_TRITON") and importlib.util.find_spec("triton") is None, reason="needs Triton"
)
TESTS = Path(__file__).parents[1]


def test_the_interpreter_agrees_with_the_references():
    """Triton reads the variable when it is imported, so this takes a process of its own."""
    models = [
        f"{TESTS}/hardware/test_placement.py::test_every_model[device-cpu-{name}]" for name in ("gat", "sage-wide")
    ]
    environment = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = python("-m", "pytest", "-q", TESTS / "kernels/test_tensor_kernels.py", *models, env=environment)
    assert done.returncode == 0, done.stdout[-4000:]


def variants():
    products = {"indices": "*i32", "values": "*fp32", "count": "i32", "width": "i32", "a": "*fp32"}
    for rows, step, x, out in [
        (8, 2, "fp32", "fp32"),
        (8, 2, "i8", "fp32"),
        (1, 16, "fp16", "fp16"),
        (8, 2, "bf16", "bf16"),
    ]:
        tile = {"ROWS": rows, "STEP": step, "WIDE": 128}
        yield "spmm_kernel", products | {"x": f"*{x}", "out": f"*{out}"}, tile
        yield "spread_kernel", products | {"x": f"*{out}", "out": "*fp32"}, tile
    yield "sddmm_kernel", products | {"x": "*bf16", "out": "*fp32"}, {"STEP": 32, "WIDE": 64}
    # Triton makes a constant of an argument that is 1.
    yield "spmm_kernel", products | {"x": "*fp32", "out": "*fp32"}, {"width": 1, "ROWS": 8, "STEP": 2, "WIDE": 16}
    yield "sddmm_kernel", products | {"x": "*fp32", "out": "*fp32"}, {"width": 1, "STEP": 32, "WIDE": 16}
    for key, slots in [("i64", 16), ("i32", 64)]:
        yield "sample_kernel", {"count": "i32", "fanout": "i32", "key": key}, {"ROWS": 32, "SLOTS": slots}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from scalegnn.kernels import triton_products, triton_sample

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = {
        name: one
        for module in (triton_products, triton_sample)
        for name, one in vars(module).items()
        if name.endswith("_kernel")
    }
    assert {name for name, *_ in variants()} == set(kernels)
    for name, types, constants in variants():
        signature = {
            one: "constexpr" if one in constants else types.get(one, "*i64") for one in kernels[name].arg_names
        }
        source = triton.compiler.ASTSource(kernels[name], signature, constants)
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert compiled.asm["cubin"]
