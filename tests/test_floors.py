"""The script from which CI takes the lowest versions."""

import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.processes import python

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs tomllib")
SCRIPT = Path(__file__).parents[1] / ".ci/floors.py"


def floors(folder, dependencies, *arguments, extra=()):
    (folder / "pyproject.toml").write_text(
        f"[project]\nname = 'ours'\ndependencies = {dependencies}\n"
        f"[project.optional-dependencies]\nlint = ['ruff>=0.1']\nmore = {list(extra)}\n"
    )
    return python(SCRIPT, *arguments, cwd=folder)


def test_every_dependency_and_extra_is_pinned(tmp_path):
    extra = ["redis[hiredis]>=5.3,<9", "ours[lint]", "elsewhere>=1; sys_platform == 'none'"]
    assert floors(tmp_path, ["numpy>=1.26"], "pins", extra=extra).stdout.split() == ["numpy==1.26", "redis==5.3"]
    assert floors(tmp_path, ["numpy>=1.26"], "pins", "--linters").stdout.split() == ["ruff==0.1"]
    assert "Give numpy one lowest version" in floors(tmp_path, ["numpy"], "pins").stderr
    assert "two different" in floors(tmp_path, ["numpy>=1"], "pins", extra=["numpy>=2"]).stderr


def test_the_check_fails_unless_the_floor_is_installed(tmp_path):
    assert floors(tmp_path, [f"numpy>={metadata.version('numpy')}"], "check").returncode == 0
    done = floors(tmp_path, ["numpy>=1.0", "absent>=1"], "check")
    assert done.returncode == 1
    assert "but its floor is 1.0" in done.stderr
    assert "absent is not installed" in done.stderr
