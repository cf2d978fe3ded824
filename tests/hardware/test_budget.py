import pytest

from fastload.hardware import budget, cgroups


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


V1 = "sys/fs/cgroup/cpu,cpuacct"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, None),
        ("0::/a/b", {"sys/fs/cgroup/a/cpu.max": "250000 100000", "sys/fs/cgroup/a/b/cpu.max": "800000 100000"}, 2.5),
        ("3:cpu,cpuacct:/docker/x", {f"{V1}/cpu.cfs_quota_us": 200000, f"{V1}/cpu.cfs_period_us": 50000}, 4),
        ("3:cpu,cpuacct:/", {f"{V1}/cpu.cfs_quota_us": -1, f"{V1}/cpu.cfs_period_us": 100000}, None),
    ],
)
def test_cpu_quota(tmp_path, membership, files, cores):
    assert cgroups.cpu_quota(machine(tmp_path, {"proc/self/cgroup": membership, **files})) == cores


def test_memory_limit(tmp_path):
    files = {"proc/self/cgroup": "0::/a", "sys/fs/cgroup/a/memory.max": "max", "sys/fs/cgroup/memory.max": 4096}
    assert cgroups.memory_limit(machine(tmp_path, files)) == 4096


def test_a_ranks_share_is_divided_once():
    everything = set(range(64))
    assert budget.share_of_cores(everything, everything, None, 8) == 8
    assert budget.share_of_cores(set(range(8)), everything, None, 8) == 8
    assert budget.share_of_cores(set(range(32)), everything, None, 8) == 8
    assert budget.share_of_cores(everything, everything, 12.0, 8) == 1.5


def test_ranks_get_whole_cores_near_their_gpu(tmp_path):
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 32},{n % 32 + 32}" for n in range(64)
    }
    devices = {"sys/bus/pci/devices/0000:0a:00.0/local_cpulist": "16-31,48-63"}
    root = machine(tmp_path, siblings | devices)
    second = budget.cpus_near("0000:0A:00.0", root)
    first = set(range(64)) - second
    shares = budget.split_cpus(first | second, [second] * 4 + [first] * 4, root)
    assert (shares[0], shares[7]) == ({16, 17, 18, 19, 48, 49, 50, 51}, {12, 13, 14, 15, 44, 45, 46, 47})
    assert sorted(cpu for share in shares for cpu in share) == list(range(64))
    for allowed, near in ((first | second, [first] * 8), (first, [first, second]), (first, [set(), set()])):
        assert {len(share) for share in budget.split_cpus(allowed, near, root)} == {len(allowed) // len(near)}
