import json
import re
import shutil
from pathlib import Path

import pytest

import scalegnn as sg
from scalegnn import options
from tests.graphs import learnable, npz_file
from tests.processes import python

pytestmark = pytest.mark.cold

TRAIN = ["-m", "scalegnn", "train", "--hidden", "8", "--layers", "2", "--epochs", "1", "--json"]


def test_import_and_help_are_light():
    script = """
import sys, threading
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
import scalegnn as sg
from scalegnn.cli.app import app
app(["train", "--help"], standalone_mode=False)
heavy = {"torch", "numba", "numpy"} & set(sys.modules)
sg.Trainer, sg.sampling.Neighbor
print(sorted(heavy), threading.active_count())
"""
    done = python("-c", script)
    assert done.stdout.splitlines()[-1] == "[] 1", done.stderr


def test_broken_extensions_do_not_stop_training_and_are_named(tmp_path):
    for name in ("pyg_lib", "torch_sparse"):
        (tmp_path / f"{name}.py").write_text("raise OSError('undefined symbol: _ZN2at')")
    env = {"PYTHONPATH": str(tmp_path)}
    done = python(*TRAIN, npz_file(tmp_path / "graph.npz", learnable()), env=env)
    assert json.loads(done.stdout)["steps"] == 1, done.stderr
    packages = json.loads(python("-m", "scalegnn", "hardware", "--json", env=env).stdout)["packages"]
    assert packages["pyg_lib"] == packages["torch_sparse"] == "broken (OSError: undefined symbol: _ZN2at)"


def test_a_read_only_package_and_home(tmp_path, monkeypatch):
    """Files stand where the cache folders would go, which stops root too."""
    site, home = tmp_path / "site", tmp_path / "blocked"
    shutil.copytree(Path(sg.__file__).parent, site / "scalegnn", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in [path for path in site.rglob("*") if path.is_dir()]:
        (folder / "__pycache__").touch()
    home.touch()
    for name in ("SCALEGNN_HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    done = python(*TRAIN, "synthetic:products:0.001", env={"HOME": str(home), "TMPDIR": str(tmp_path)}, cwd=site)
    assert json.loads(done.stdout)["steps"] == 1, done.stderr
    assert not list(tmp_path.rglob("*.nbi"))


def test_the_manual_names_every_option():
    manual = "".join(path.read_text() for path in (Path(__file__).parents[1] / "docs").glob("*.md"))
    groups = [group for name, group in vars(options).items() if re.fullmatch(r"[A-Z]\w+Options", name)]
    names = {field.name for group in groups for field in options.fields(group)}
    assert len(names) > 20
    assert [name for name in names if not re.search(rf"`(--)?{name.replace('_', '[-_]')}\b", manual)] == []
