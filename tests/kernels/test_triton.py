"""Triton's kernels without a GPU: in its interpreter, and through its compiler."""

import importlib.util
import os
import re
from itertools import cycle
from pathlib import Path
from unittest import mock

import pytest
import torch

from scalegnn.kernels import triton_examples
from scalegnn.kernels.triton_support import declared_kernels
from tests.processes import python
from tests.simulated.triton_launches import bind

# CI sets the variable, so that a missing package fails there.
needs_triton = pytest.mark.skipif(
    not os.environ.get("SCALEGNN_TEST_TRITON") and importlib.util.find_spec("triton") is None, reason="needs Triton"
)
pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]
TESTS = Path(__file__).parents[1]


def test_the_interpreter_agrees_with_the_references():
    """Triton reads the variable when it is imported, so this takes a process of its own."""
    models = [
        f"{TESTS}/hardware/test_placement.py::test_every_model[device-simulated-{name}]"
        for name in ("gat", "sage-wide")
    ]
    models.append(f"{TESTS}/hardware/test_capture.py::test_a_replay_samples_the_hosts_blocks")
    environment = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = python("-m", "pytest", "-q", TESTS / "kernels/test_tensor_kernels.py", *models, env=environment)
    assert done.returncode == 0, done.stdout[-4000:]


@pytest.fixture(scope="module", autouse=True)
def _compiler_cache(tmp_path_factory):
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton"))):
        yield


def launches_of(name, arguments):
    """Each Triton function that a kernel launches for these arguments, and what it passes to it."""
    from triton.runtime.jit import JITFunction

    with mock.patch.object(JITFunction, "run", autospec=True) as run:
        declared_kernels()[name].launcher(*arguments)
    return [
        (function, args, {key: value for key, value in kwargs.items() if key not in ("grid", "warmup")})
        for (function, *args), kwargs in run.call_args_list
    ]


def ptx_of_launch(function, args, kwargs, capability):
    """Compiled with the types, constants and alignments that a launch on a GPU would find."""
    import triton
    from triton.backends.compiler import GPUTarget

    bound, specialization = bind(function, args, kwargs, capability)
    signature = {key: kind for key, (kind, _) in specialization.items()}
    constants = {key: bound[key] for key in bound if signature[key] == "constexpr"}
    target = GPUTarget("cuda", capability, 32)
    backend = triton.compiler.make_backend(target)
    hints = {
        (place,): backend.parse_attr(hint)
        for place, (_, hint) in enumerate(specialization.values())
        if isinstance(hint, str)
    }
    compiled = triton.compile(triton.compiler.ASTSource(function, signature, constants, hints), target=target)
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]


def ptx_of(name, arguments, capability):
    return "".join(ptx_of_launch(*launch, capability) for launch in launches_of(name, arguments))


@pytest.mark.parametrize("name", declared_kernels())
def test_every_example_compiles(name):
    """The two generations of GPU take turns, since each compilation takes about a second."""
    examples = list(declared_kernels()[name].examples())
    assert len(examples) > 1
    for example, capability in zip(examples, cycle([80, 90])):
        assert f".target sm_{capability}" in ptx_of(name, example, capability)


@pytest.mark.parametrize("name", ["spmm", "spread", "sddmm", "drop"])
def test_the_examples_reach_every_tile(name):
    def tile(arguments):
        return tuple(launches_of(name, arguments)[0][2].get(key) for key in ("ROWS", "STEP", "WIDE"))

    examples, launched = list(declared_kernels()[name].examples()), set()
    for example in examples:
        for width in (1, 16, 17, 33, 65, 129, 1000):
            launched.add(tile([torch.ones(len(x), width) if getattr(x, "ndim", 0) == 2 else x for x in example]))
    assert launched == set(map(tile, examples))


def vector_loads(ptx):
    return len(re.findall(r"ld\.global\.v[24]\.", ptx))


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["spmm", "spread", "sddmm"])
def test_a_width_of_100_is_loaded_in_vectors(name, capability):
    example = next(getattr(triton_examples, name)())
    assert example[3].shape[1] == 100
    assert vector_loads(ptx_of(name, example, capability))


def test_rows_that_start_off_a_boundary_are_not_loaded_in_vectors():
    """A GPU would stop with a misaligned address."""
    *matrix, x, dtype = next(triton_examples.spmm())
    assert vector_loads(ptx_of("spmm", (*matrix, x.half(), dtype), 90))
    assert not vector_loads(ptx_of("spmm", (*matrix, x.half()[1:], dtype), 90))
