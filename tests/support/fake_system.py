"""A stand-in for the other processes."""

import time

from agent.errors import AgentError
from agent.inference.schemas import (
    EngineStats,
    GenerationStats,
    ListedModel,
    MemoryPlan,
    ModelDownload,
    ModelListing,
)
from agent.retention.policy import RetentionLimits
from gatepost.server.system import forecast_disk
from gatepost.settings import Settings, SettingsStore
from gatepost.settings.dashboard import DashboardSettings
from vlm_engine import ExpertUse, Status
from web.context import OnvifDevice, ProcessStats, SystemStats

MB = 10**6


class FakeSystem:
    def __init__(self, agent):
        self.agent, self.is_engine_up = agent, True
        self.pictures, self.pushed_frames, self.chosen, self.active_downloads = {}, [], {}, []
        self.num_videos = 0

    def live_image(self, camera):
        return self.pictures.get(camera)

    def live_video(self, key):
        self.num_videos += 1
        try:
            while True:
                yield b"no browser plays this"
                time.sleep(0.05)
        finally:
            self.num_videos -= 1

    def push_frame(self, key, picture):
        self.pushed_frames.append((key, picture))

    def discover(self):
        return [OnvifDevice(url="onvif://127.0.0.1:9", name="<b>Gate</b>", model=None)]

    def stats(self):
        experts = ExpertUse(hits=900, misses=100, read_bytes=70 * MB)
        caches = {"prefix_cache_bytes": 3 * MB, "expert_cache_bytes": 40 * MB}
        loaded = Status(model="maker/small", backend="cpu", kv="k8v4", experts=experts, **caches)
        writing = GenerationStats(answers=1, prompt_tokens=90, prefill_tps=300, decode_tps=42.5, seconds=1.5)
        sizes = {"memory_bytes": 6000 * MB, "budget_bytes": 3000 * MB, "process_bytes": {"engine": 900 * MB}}
        is_up = self.is_engine_up
        return SystemStats(
            processes=[
                ProcessStats(name="engine", used_bytes=700 * MB if is_up else None, planned_bytes=900 * MB)
            ],
            plan=MemoryPlan(model="maker/small", reasons=["It fits."], **sizes) if is_up else None,
            engine=EngineStats(queue_depth=2, writing=writing, models=[loaded]) if is_up else None,
            backlog=self.agent.backlog(),
            disk=forecast_disk(self.agent.storage(), RetentionLimits()),
            faults=[] if is_up else ["the engine is restarting"],
        )

    def models(self):
        if not self.is_engine_up:
            raise AgentError("the engine is restarting")
        facts = {
            "role": "vision",
            "in_use": False,
            "downloaded": False,
            "download_bytes": 500 * MB,
            "note": "",
        }
        return ModelListing(
            models=[ListedModel(model=name, **facts) for name in ("maker/small", "maker/big")],
            chosen=self.chosen.get(False),
            chosen_large=self.chosen.get(True),
            overridden=False,
        )

    def choose_model(self, model, is_large):
        self.chosen[is_large] = model

    def download(self):
        self.active_downloads = [
            ModelDownload(model="maker/small", state="downloading", done_bytes=100 * MB, total_bytes=500 * MB)
        ]

    def downloads(self):
        return self.active_downloads


def settings_service(agent):
    """The real settings of the agent's data folder."""
    return DashboardSettings(SettingsStore(Settings(data=agent._ctx.media.data)))
