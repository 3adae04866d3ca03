from vlm_engine.planning.host import CgroupLimit, cgroup_limits


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_a_limit_may_be_on_a_parent_and_reclaimable_pages_are_spare(tmp_path):
    files = {
        "proc/self/cgroup": "0::/system.slice/gatepost.service",
        "sys/fs/cgroup/system.slice/gatepost.service/memory.max": "max",
        "sys/fs/cgroup/system.slice/memory.max": 6000,
        "sys/fs/cgroup/system.slice/memory.high": 5000,
        "sys/fs/cgroup/system.slice/memory.current": 4000,
        "sys/fs/cgroup/system.slice/memory.stat": "anon 2500\ninactive_file 1500",
    }
    assert cgroup_limits(system(tmp_path, files)) == [CgroupLimit(5000, 2500)]


def test_version_1_in_a_container_that_cannot_see_its_own_path(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 2000,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 500,
    }
    assert cgroup_limits(system(tmp_path, files)) == [CgroupLimit(2000, 1500)]
    assert cgroup_limits(system(tmp_path, {"sys/fs/cgroup/memory/memory.limit_in_bytes": 2**63 - 4096})) == []


def test_a_system_with_no_groups_has_no_limits(tmp_path):
    assert cgroup_limits(tmp_path) == []
