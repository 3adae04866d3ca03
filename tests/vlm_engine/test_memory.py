from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from vlm_engine import memory
from vlm_engine.memory import MemoryMonitor, MemoryPressure, pressure_level, read_pressure
from vlm_engine.planning.host import CgroupLimit

GB = 10**9


@dataclass
class FakeModel:
    idle_s: float | None
    model: str = "a model"
    calls: list = field(default_factory=list)

    def drop_caches(self):
        self.calls.append("drop")

    def unload(self):
        self.calls.append("unload")
        self.idle_s = None


@pytest.mark.parametrize(
    ("spare", "total", "level"),
    [(1, 6, "NONE"), (0.5, 6, "LOW"), (0.2, 6, "CRITICAL"), (2, 64, "NONE"), (1, 64, "LOW")],
)
def test_pressure_goes_by_share_on_a_small_machine_and_by_bytes_on_a_large(spare, total, level):
    assert pressure_level(spare * GB, total * GB) is MemoryPressure[level]


def test_a_container_s_limit_counts_however_much_the_machine_has_free(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=50 * GB, total=64 * GB))
    monkeypatch.setattr(memory.host, "cgroup_limits", lambda: [CgroupLimit(4 * GB, GB // 10)])
    assert read_pressure() is MemoryPressure.CRITICAL


def test_caches_are_freed_first_and_then_idle_models_one_at_a_time(caplog):
    busy, idle, most_idle, absent = models = [FakeModel(0), FakeModel(60), FakeModel(600), FakeModel(None)]
    levels = iter([MemoryPressure.NONE, MemoryPressure.LOW, *[MemoryPressure.CRITICAL] * 3])
    monitor = MemoryMonitor(lambda: models, lambda: next(levels))
    for _ in range(5):
        monitor.check()
    assert most_idle.calls == ["drop", "drop", "unload"]
    assert idle.calls == ["drop", "drop", "drop", "unload"]
    assert (busy.calls, absent.calls) == (["drop"] * 4, [])
    assert caplog.text.count("giving up its caches") == 1
