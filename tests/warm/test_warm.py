import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.processes import kill_with_descendants, python

IS_WARM = "import sys; print('torch' in sys.modules)"
WAITS = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


@pytest.fixture(autouse=True)
def _warm_starts_are_on(request):
    if sys.platform != "linux" or request.config.option.cold:
        pytest.skip("no process is forked")


def test_a_process_and_its_own_child_start_warm():
    parent = f"{IS_WARM}; sys.stdout.flush(); import subprocess; subprocess.run([sys.executable, '-c', {IS_WARM!r}])"
    assert python("-c", parent).stdout.split() == ["True", "True"]


@pytest.mark.cold
def test_a_marked_test_starts_them_cold():
    assert python("-c", IS_WARM).stdout.split() == ["False"]


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "1 / 0", "os.kill(os.getpid(), 9)"])
@pytest.mark.parametrize("form", ["-c", "-m", "script"])
def test_a_fork_sees_and_gives_what_a_new_process_does(tmp_path, form, ending):
    code = "import os, sys\nprint(__name__, sys.argv[1:], sys.path[0], os.getcwd(), os.environ['WORD'], flush=True)\n"
    (tmp_path / "job.py").write_text(code + ending)
    command = {"-c": ["-c", code + ending], "-m": ["-m", "job"], "script": ["job.py"]}[form]
    warm = python(*command, "a b", env={"WORD": "é"}, cwd=tmp_path)
    cold = python(*command, "a b", env={"WORD": "é", "PYTHONPATH": ""}, cwd=tmp_path)
    assert (warm.returncode, warm.stdout) == (cold.returncode, cold.stdout)
    assert warm.stderr.splitlines()[-1:] == cold.stderr.splitlines()[-1:]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_signal_reaches_the_fork(name):
    with subprocess.Popen([sys.executable, "-c", WAITS], stdout=subprocess.PIPE) as process:
        fork = psutil.Process(int(process.stdout.readline()))
        os.kill(process.pid, number := getattr(signal, name))
        assert process.wait(60) == -number
        fork.wait(60)


def test_the_children_of_a_fork_are_killed_with_it():
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {WAITS!r}])"
    with subprocess.Popen([sys.executable, "-c", parent], stdout=subprocess.PIPE) as process:
        child = psutil.Process(int(process.stdout.readline()))
        kill_with_descendants(process.pid)
        child.wait(60)


def test_two_ranks_share_neither_random_numbers_nor_hashes():
    code = "import numpy, torch; print(torch.rand(4).tolist(), numpy.random.rand(), hash('a'), sep='|')"
    zero, one, two = (python("-c", code, env={"RANK": rank}).stdout.split("|") for rank in "012")
    assert all(ours != theirs for ours, theirs in zip(zero, one, strict=True))
    assert all(ours != theirs for ours, theirs in zip(zero[:2], two[:2], strict=True))
