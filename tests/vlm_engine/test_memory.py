from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from vlm_engine import memory
from vlm_engine.memory import MemoryMonitor, MemoryPressure, pressure_level, read_pressure
from vlm_engine.planning.host import CgroupLimit

GB = 10**9


@dataclass
class Holder:
    idle_s: float | None
    model: str = "a model"
    told: list = field(default_factory=list)

    def drop_caches(self):
        self.told.append("drop")

    def unload(self):
        self.told.append("unload")
        self.idle_s = None


@pytest.mark.parametrize(
    ("spare", "total", "level"),
    [(1, 6, "NONE"), (0.5, 6, "LOW"), (0.2, 6, "CRITICAL"), (2, 64, "NONE"), (1, 64, "LOW")],
)
def test_pressure_goes_by_share_on_a_small_machine_and_by_bytes_on_a_large(spare, total, level):
    assert pressure_level(spare * GB, total * GB) is MemoryPressure[level]


def test_a_container_s_limit_counts_however_much_the_machine_has_free(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=50 * GB, total=64 * GB))
    monkeypatch.setattr(memory.cgroups, "limits", lambda: [CgroupLimit(4 * GB, GB // 10)])
    assert read_pressure() is MemoryPressure.CRITICAL


def test_caches_go_first_and_then_idle_models_one_at_a_time(caplog):
    busy, idle, idlest, absent = holders = [Holder(0), Holder(60), Holder(600), Holder(None)]
    levels = iter([MemoryPressure.NONE, MemoryPressure.LOW, *[MemoryPressure.CRITICAL] * 3])
    relief = MemoryMonitor(lambda: holders, lambda: next(levels))
    for _ in range(5):
        relief.check()
    assert idlest.told == ["drop", "drop", "unload"]
    assert idle.told == ["drop", "drop", "drop", "unload"]
    assert (busy.told, absent.told) == (["drop"] * 4, [])
    assert caplog.text.count("giving up its caches") == 1
