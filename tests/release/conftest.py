import warnings

import pytest
import torch

import scalegnn as sg


@pytest.fixture(scope="session")
def release_cache(tmp_path_factory):
    """One cache for all of these tests, so that the machine is calibrated once."""
    return tmp_path_factory.mktemp("release-cache")


@pytest.fixture(autouse=True)
def _like_the_recorder(release_cache, tmp_path, monkeypatch):
    """An empty working folder and one thread. Small graphs draw warnings, which other tests check."""
    monkeypatch.setenv("SCALEGNN_HOME", str(release_cache))
    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sg.ScaleGNNWarning)
        yield
    torch.set_num_threads(threads)
