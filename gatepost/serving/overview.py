"""The engine's side of the System page: the plan, the models, and how fast they write."""

import threading
from dataclasses import asdict

from gatepost.errors import CommandError
from gatepost.models import Models as OwnModels
from gatepost.serving.downloads import Downloads
from gatepost.settings import Settings
from gatepost.sizing.candidates import plan_for
from gatepost.sizing.choice import choose_model, chosen_at, chosen_model
from gatepost.sizing.inventory import suitable, take_inventory
from gatepost.sizing.plan import owners_choice, owners_large_model, read_site
from gatepost.sizing.reasons import reasons_for
from vlm_engine import Generation
from vlm_engine.upkeep import selftest
from web.host import MemoryPlan, Model, Models, Writing


class Overview:
    def __init__(self, settings: Settings, models: OwnModels) -> None:
        self._settings, self._models = settings, models
        self.downloads, self.writing = Downloads(), Writing()
        self._counting = threading.Lock()
        self._plan: tuple[object, MemoryPlan] | None = None
        self._wanted: dict[bool, str | None] = {}

    def count(self, written: Generation) -> Generation:
        with self._counting:
            before = self.writing
            self.writing = Writing(
                answers=before.answers + 1,
                prompt_tokens=before.prompt_tokens + written.prompt_tokens,
                cached_tokens=before.cached_tokens + written.cached_tokens,
                written_tokens=before.written_tokens + written.written_tokens,
                prefill_tps=written.prefill_tps,
                decode_tps=written.decode_tps,
                seconds=written.total_s,
            )
        return written

    def plan(self) -> MemoryPlan:
        """It is kept until the cameras or the choice change, since making one may ask the hub."""
        settings = self._settings
        site = read_site(settings)
        stamp = site.num_cameras, chosen_at(settings.data)
        if self._plan is None or self._plan[0] != stamp:
            made, budget = plan_for(site, owners_choice(settings), owners_large_model(settings)), site.budget
            self._plan = (
                stamp,
                MemoryPlan(
                    model=made.fit.entry.model,
                    memory_bytes=site.host.memory_bytes,
                    budget_bytes=budget.usable,
                    process_bytes={
                        "server": budget.server,
                        "recorder": budget.recorder,
                        "perception": budget.detector + budget.cameras,
                        "engine": made.peak_bytes - budget.outside_engine,
                    },
                    reasons=reasons_for(made),
                ),
            )
        return self._plan[1]

    def models(self) -> Models:
        settings = self._settings
        return Models(
            models=[Model.model_validate(asdict(item)) for item in take_inventory(settings)],
            chosen=chosen_model(settings.data),
            chosen_large=chosen_model(settings.data, is_large=True),
            overridden=bool(settings.model or settings.large_model),
        )

    def download(self) -> None:
        for model in self._models.needed():
            self.downloads.start(model)

    def choose(self, model: str | None, is_large: bool) -> None:
        """Only from the list, so that a browser can name no folder of this machine."""

        def settle() -> None:
            if self._wanted[is_large] == model:  # Or else a later choice stands.
                choose_model(self._settings.data, model, is_large=is_large)

        if model is not None:
            listed = take_inventory(self._settings)
            if model not in (item.model for item in listed if item.role not in ("search", "detection")):
                raise CommandError("that model is not listed; `gatepost models use` takes any other")
            suitable(self._settings, model, is_large=is_large)
            selftest.forget(model)
        self._wanted[is_large] = model
        self.downloads.start(model, settle) if model else settle()
