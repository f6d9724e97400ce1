import json
import sys

import pytest

from scalegnn.cli.app import main
from tests.graphs import learnable, npz_file


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, beside graph.npz. Returns its JSON, or its error message."""
    monkeypatch.chdir(tmp_path)
    npz_file("graph.npz", learnable())

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["scalegnn", *map(str, arguments), "--json"])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        assert status == 0 or out == ""
        return err if status else json.loads(out)

    return run
