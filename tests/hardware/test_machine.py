import pytest
import torch

import scalegnn as sg
from scalegnn.hardware import calibration, limits
from scalegnn.hardware.memory import available_bytes, total_bytes
from tests.graphs import learnable, sage_trainer

MIB = 2**20
VERSION_2 = {
    "cgroup": "0::/pod/job\n",
    "pod/memory.max": f"{900 * MIB}\n",
    "pod/memory.stat": f"anon {200 * MIB}\nfile {600 * MIB}\nshmem {100 * MIB}\n",
    "pod/job/memory.max": "max\n",
    "pod/job/cpu.max": "50000 100000\n",
    "pod/cpu.max": "max 100000\n",
}
VERSION_1 = {  # in a container, the group's own path is not mounted
    "cgroup": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n",
    "memory/memory.limit_in_bytes": f"{900 * MIB}\n",
    "memory/memory.stat": f"cache {600 * MIB}\ntotal_rss {200 * MIB}\ntotal_shmem {100 * MIB}\n",
    "cpu/cpu.cfs_quota_us": "100000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1])
def test_a_containers_limits_count(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_CGROUP", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "cgroup")
    assert (limits.allowed_cores(), total_bytes(), available_bytes()) == (1, 900 * MIB, 600 * MIB)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(limits.psutil.cpu_count())
    limits.limit_threads()
    assert torch.get_num_threads() == 1


def test_the_calibration_is_cached_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_ROUNDS", 1)
    first = calibration.host_rates()
    assert min(first.matmul, first.gather, first.copy, first.fresh, first.calls, *first.library.values()) > 0
    assert calibration.host_rates() == first
    (file,) = tmp_path.rglob("*.json")
    file.write_text("{")
    assert calibration.host_rates() != first


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:1"}, "Cannot train on cuda:1"),
        ({"device": "gpu"}, "Use auto, cpu, cuda"),
        ({"precision": "fp16"}, "no fp16 arithmetic"),
        ({"device_memory": "1GiB"}, "is for a GPU"),
    ],
)
def test_what_the_machine_lacks_is_refused(options, message):
    with pytest.raises(sg.ScaleGNNError, match=message):
        sage_trainer(learnable(), **options)
