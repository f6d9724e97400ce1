"""Triton's kernels on the stand-in."""

import os
from unittest import mock


def install(gpu, stack):
    stack.enter_context(mock.patch.dict(os.environ, SCALEGNN_TRITON="0"))
