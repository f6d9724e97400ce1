import os

import pytest
import torch_geometric.typing


@pytest.fixture(params=["pyg-lib", "torch-sparse"])
def engine(request, monkeypatch):
    """Makes PyG sample with one extension. CI's second lane sets SCALEGNN_TEST_EXTENSIONS, so it cannot skip."""
    flags = torch_geometric.typing
    if not (flags.WITH_PYG_LIB and flags.WITH_TORCH_SPARSE):
        assert not os.environ.get("SCALEGNN_TEST_EXTENSIONS"), "pyg-lib and torch-sparse must import in this lane"
        pytest.skip("needs pyg-lib and torch-sparse")
    monkeypatch.setattr(flags, "WITH_PYG_LIB", request.param == "pyg-lib")
    monkeypatch.setattr(flags, "WITH_TORCH_SPARSE", request.param == "torch-sparse")
    return request.param
