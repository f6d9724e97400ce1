"""Where a release's record lies, and how to tell whether today's values still agree with it."""

import json
import math
import re
from pathlib import Path

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-d3e8753"

# Another CPU, or another torch, sums in another order. That moves these short runs by about a millionth.
RELATIVE, ABSOLUTE = 1e-4, 2e-5
# These follow what torch and the kernels allocate in a traced step, which depends a little on both.
TRACED_BYTES, TRACED_RELATIVE = ("activation_bytes", "peak_device_bytes", "cached_rows"), 0.02
# On a CPU a layer's output is freed before its backward pass, so a step holds less than it did in the release.
LEAST_TRACED_SHARE = 0.8
# The release prepared the weights of a GAT's input layer twice in a step, and counted both times.
FLOPS, FLOPS_RELATIVE = ("step_flops", "epoch_flops"), 0.01

VARIES = "(varies)"
MEASURED = re.compile(r"seconds|per_second|private_bytes|mapped_bytes")


def recorded(name):
    return json.loads((RELEASE / f"{name}.json").read_text(encoding="utf-8"))


def plain(value):
    """As JSON would give it back, with tensors and arrays as lists."""
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def keys_only(value):
    """The nested keys, without their values. A list stands for all of its items by its first."""
    if isinstance(value, dict):
        return {key: keys_only(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        return {"each": keys_only(value[0])}
    return VARIES


def steady(value, also=()):
    """Without the values that depend on the machine: times, memory, and those under the keys in `also`."""
    if isinstance(value, dict):
        return {
            key: keys_only(item) if key in also or MEASURED.search(str(key)) else steady(item, also)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [steady(item, also) for item in value]
    return value


def differences(old, new, where=""):
    """A line for each thing that is gone or has changed. A dict may have gained keys; a list may not grow."""
    if old == VARIES:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key in new:
                yield from differences(old[key], new[key], f"{where}/{key}")
            else:
                yield f"{where}/{key} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for position, (one, other) in enumerate(zip(old, new, strict=True)):
            yield from differences(one, other, f"{where}/{position}")
    elif not _agree(old, new, where):
        yield f"{where} was {old!r}, and is {new!r}"


def _agree(old, new, where):
    if type(old) is not type(new):
        return False
    if isinstance(old, int) and where.endswith(TRACED_BYTES):
        least = LEAST_TRACED_SHARE if where.endswith("activation_bytes") else 1 - TRACED_RELATIVE
        return old * least <= new <= old * (1 + TRACED_RELATIVE)
    if isinstance(old, int) and where.endswith(FLOPS):
        return old * (1 - FLOPS_RELATIVE) <= new <= old
    if isinstance(old, float):
        return math.isclose(old, new, rel_tol=RELATIVE, abs_tol=ABSOLUTE) or (math.isnan(old) and math.isnan(new))
    return old == new


def assert_kept(old, new):
    __tracebackhide__ = True
    assert old, "The record is empty."
    found = list(differences(plain(old), plain(new)))
    assert not found, "\n".join([f"{len(found)} differences from the release:", *found[:30]])
