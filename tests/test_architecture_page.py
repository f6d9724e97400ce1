"""What docs/architecture.md says is true."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.processes import python, with_repository

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def section(title):
    return PAGE.partition(f"\n## {title}\n")[2].partition("\n## ")[0]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Follows "Adding a sampler" in a copy of the package. The copy has the kernels that Numba has cached so far."""
    folder = tmp_path_factory.mktemp("new-sampler")
    package = shutil.copytree(ROOT / "scalegnn", folder / "scalegnn", ignore=shutil.ignore_patterns("*.tmp.*"))
    sampler, line = re.findall(r"```\w+\n(.*?)```", section("Adding a sampler"), re.DOTALL)
    assert line.count("\n") == 1
    (package / "sampling/walks.py").write_text(sampler)
    options = package / "options.py"
    options.write_text(options.read_text().replace("\nSAMPLERS = {\n", f"\nSAMPLERS = {{\n{line}"))
    # The working folder comes first on the path, so the copy is what gets imported.
    environment = with_repository() | {"SCALEGNN_HOME": str(folder / "home")}
    done = python("-m", "tests.new_sampler_job", folder / "checkpoints", env=environment, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_example_sampler_trains_plans_resumes_and_runs_on_two_ranks(outcomes):
    losses = outcomes["unbroken"]["losses"]
    assert len(losses) == 3 * 8
    assert losses["24"] < losses["1"] / 2
    assert outcomes["unbroken"]["valid"] > 0.8

    for name, steps in {"plan": 8, "plan from counts": 586}.items():
        plan = outcomes[name]
        assert (plan["fits"], plan["steps"], plan["config"]["sampler"]) == (True, steps, "walks")

    broken, resumed = outcomes["broken"]["losses"], outcomes["resumed"]["losses"]
    assert (len(broken), next(iter(resumed))) == (12, "11")
    assert broken | resumed == losses

    assert outcomes["two ranks"]["ranks"] == 2
    assert outcomes["two ranks"]["losses"] == pytest.approx(losses, abs=1e-4)


def test_the_table_of_packages_is_the_import_contract():
    layers = re.search(r"\nlayers = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.DOTALL)[1]
    rows = re.findall(r"(?m)^\| (`.*?`) \|", section("Packages"))
    assert [re.findall(r"\w+", row) for row in rows] == [re.findall(r"\w+", layer) for layer in layers.split(",")[:-1]]


def test_the_files_that_the_page_names_exist():
    paths = set(re.findall(r"`([\w/]+\.py)`", PAGE)) - {"sampling/walks.py"}
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "scalegnn" / path).exists()] == []
