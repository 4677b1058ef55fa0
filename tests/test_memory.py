"""Memory and cores within the limits of a container or a Slurm job."""

import psutil
import pytest

from bvdjax import devices

MB = 10**6
UNLIMITED = 9223372036854771712  # how version 1 of control groups writes "no limit"
JOB = "system.slice/slurmstepd.scope/job_7"


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Lay out /proc/self/cgroup and the files under /sys/fs/cgroup."""

    def lay_out(groups, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(devices, "ROOT", tmp_path)
    return lay_out


LIMITED = {  # each leaves 70 MB
    "docker": ("0::/", {"memory.max": 100 * MB, "memory.current": 30 * MB}),
    "docker, version 1, which names a group that it does not show": (
        "5:cpu,cpuacct:/docker/a1\n4:memory:/docker/a1\n0::/docker/a1",
        {"memory/memory.limit_in_bytes": 100 * MB, "memory/memory.usage_in_bytes": 30 * MB},
    ),
    "slurm, with the limit on the job and another step using memory": (
        f"0::/{JOB}/step_0/user/task_0",
        {
            f"{JOB}/memory.max": 100 * MB,
            f"{JOB}/memory.current": 30 * MB,
            f"{JOB}/step_0/user/memory.max": 100 * MB,
            f"{JOB}/step_0/user/memory.current": 5 * MB,
            f"{JOB}/step_0/user/task_0/memory.max": "max",
            f"{JOB}/step_0/user/task_0/memory.current": 5 * MB,
        },
    ),
    "slurm, version 1, after reading a dataset": (
        "4:memory:/slurm/job_7/step_0\n1:name=systemd:/a:b",
        {
            "memory/slurm/job_7/memory.limit_in_bytes": 100 * MB,
            "memory/slurm/job_7/memory.usage_in_bytes": 90 * MB,
            "memory/slurm/job_7/memory.stat": (
                f"inactive_file 0\ntotal_active_file {10 * MB}\ntotal_inactive_file {50 * MB}"
            ),
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED,
            "memory/slurm/job_7/step_0/memory.usage_in_bytes": 90 * MB,
        },
    ),
    "cached files fill the limit, and shared memory cannot be dropped": (
        "0::/",
        {
            "memory.max": 100 * MB,
            "memory.current": 100 * MB,
            "memory.stat": (
                f"file {90 * MB}\nshmem {20 * MB}\nactive_file {30 * MB}\ninactive_file {40 * MB}"
            ),
        },
    ),
}


@pytest.mark.parametrize("case", LIMITED)
def test_the_tightest_limit_decides(system, case):
    system(*LIMITED[case])
    assert devices.host_memory() == 70 * MB
    devices.require_host_memory(35 * MB)
    with pytest.raises(ValueError, match=r"need 0\.072 GB, but this process has 0\.07 GB"):
        devices.require_host_memory(36 * MB)


@pytest.mark.skipif(not devices.on_cpu(), reason="an accelerator has memory of its own")
def test_a_cpu_device_has_the_containers_memory(system):
    system(*LIMITED["docker"])
    assert devices.free_memory() == 70 * MB


def test_a_group_over_its_limit_has_nothing_left(system):
    system("0::/", {"memory.max": 100 * MB, "memory.current": 101 * MB})
    assert devices.host_memory() == 0


@pytest.mark.parametrize("groups", [None, "0::/user.slice"])
def test_without_a_limit_the_machine_decides(system, groups):
    if groups:
        system(groups, {"user.slice/memory.max": "max", "user.slice/memory.current": MB})
    assert 100 * MB < devices.host_memory() <= psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("groups", "files", "most"),
    [
        ("0::/pod/main", {"pod/cpu.max": "50000 100000", "pod/main/cpu.max": "max 100000"}, 1),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 10**6),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 10**6),
    ],
)
def test_a_quota_limits_the_cores(system, groups, files, most):
    unlimited = devices.cores()
    system(groups, files)
    assert devices.cores() == min(unlimited, most)
