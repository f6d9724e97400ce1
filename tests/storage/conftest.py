import pytest

from scalegnn.graph import arrays, hot
from scalegnn.storage import stores


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 1024)
    monkeypatch.setattr(hot, "_SHARE", 0.05)
    monkeypatch.setattr(stores, "FIRST_CONTACT_SECONDS", 0.2)
