"""Lists, downloads and tests models, for `gatepost models`."""

import logging
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from gatepost.instance import find_server
from gatepost.planning.budget import reserve_space_for_footage
from gatepost.planning.model_choice import ModelChoice
from gatepost.planning.plan import (
    configured_choice,
    make_plan,
    read_plan_inputs,
    select_configured_models,
    select_models,
    select_offline,
)
from gatepost.remotes import needs_local_model
from gatepost.settings import Settings
from vlm_engine import Engine, ModelError, hub, selftest, sentences
from vlm_engine.config import ModelCandidate
from vlm_engine.graphs import detr, siglip
from vlm_engine.hub import cache, models
from vlm_engine.planning.catalog import CATALOG, full_name, look_up
from vlm_engine.planning.planner import Constraints, ModelPlan, Ranking, gigabytes
from vlm_engine.planning.spec import UnknownModelSpec

log = logging.getLogger(__name__)

_FAILED_SELF_TEST = "it failed its self-test"


@dataclass(frozen=True)
class ModelListItem:
    """One row of `gatepost models list`. The field names are its JSON keys."""

    model: str
    role: str
    in_use: bool
    downloaded: bool
    download_bytes: int | None
    disk_bytes: int
    has_run: bool
    """Whether this project has run it."""
    note: str
    offered: bool
    """Whether it is a more capable model that suits this machine, and is downloaded only if chosen."""


def list_models(settings: Settings) -> list[ModelListItem]:
    """Lists the catalog and every other model on this machine. It needs no network."""
    inputs = read_plan_inputs(settings)
    constraints = Constraints(kv=settings.kv)
    ranking = inputs.rank(constraints)
    notes = {entry.model: _note(inputs.plan_model(entry, constraints), ranking) for entry in CATALOG}
    in_use = set(_small_models(settings))
    if needs_local_model(settings):
        usable = (each.entry.model for each in ranking.usable)
        main = settings.model or next((each for each in usable if notes[each] != _FAILED_SELF_TEST), None)
        if main and settings.large_model and not settings.model:  # The large model takes some of its memory.
            main = select_offline(settings, inputs).first.model
        in_use |= {full_name(each) for each in (main, settings.large_model, settings.draft_model) if each}
    better = takewhile(lambda model: model not in in_use or model == inputs.large_model, notes)
    offered = {each.entry.model for each in ranking.offered}.intersection(better) - in_use

    def item(model: str, role: str, size: int | None = None, *, has_run: bool) -> ModelListItem:
        on_disk = models.disk_usage(model).num_bytes
        is_cached, note = hub.is_cached(model), notes.get(model, "")
        return ModelListItem(
            model, role, model in in_use, is_cached, size, on_disk, has_run, note, model in offered
        )

    items = [
        item(e.model, "vision" if e.has_vision else "text", e.download_bytes, has_run=e.is_tested)
        for e in CATALOG
    ]
    items += [item(siglip.MODEL, "search", has_run=True), item(detr.MODEL, "detection", has_run=True)]
    items.append(item(sentences.MODEL, "languages", has_run=True))
    others = {*models.stored_models(), *in_use} - {each.model for each in items}
    return items + [item(model, "your own", has_run=False) for model in sorted(others)]


def needed_models(settings: Settings) -> list[str]:
    """Lists the models that the current settings use, the main VLM first."""
    if not needs_local_model(settings):
        return _small_models(settings)
    selection = select_configured_models(settings)
    extras = [selection.first.options.draft_model, selection.large.model if selection.large else None]
    return [selection.first.model, *filter(None, extras), *_small_models(settings)]


def pull_model(settings: Settings, model: str) -> Path:
    """Downloads a model if it fits in memory and on disk. If it is already here, checks and repairs it."""
    reserve_space_for_footage(settings)
    is_planned = model not in (siglip.MODEL, detr.MODEL, sentences.MODEL, settings.draft_model)
    if is_planned and not hub.is_downloaded(model):
        try:
            make_plan(replace(read_plan_inputs(settings), is_alone=True), look_up(model), Constraints())
        except UnknownModelSpec as error:
            log.warning("%s. It may not fit in this machine's memory.", error)
    was_damaged = hub.find_damage(model, is_thorough=True)
    folder = hub.fetch(model)
    damaged_builds = models.find_damaged_builds(model)
    for each, damage in damaged_builds.items():
        log.warning("%s will be built again at its next use: %s", each.name, damage)
        cache.delete_builds(each)
    if was_damaged or damaged_builds:
        selftest.forget(model)
    return folder


def check_suitable(settings: Settings, model: str, *, is_large: bool) -> ModelCandidate:
    """Returns how a model would be run, or raises `ModelError` if it cannot be used.

    A main model must fit and must take images. A large model must fit beside the main one.
    """
    if is_large:
        large = select_models(read_plan_inputs(settings), configured_choice(settings), model).large
        assert large
        return large
    candidate = select_models(read_plan_inputs(settings), ModelChoice(model=model, kv=settings.kv)).first
    try:
        if not look_up(model).has_vision:
            raise ModelError(
                f"{model} reads text only, so it cannot describe events. Try it with generate --model"
            )
    except UnknownModelSpec as error:
        log.debug("Only loading it will show whether it takes images: %s", error)
    return candidate


def download_and_test(settings: Settings, model: str, *, is_large: bool = False) -> None:
    """Downloads a model and runs its self-test. Raises `ModelError` if it is unsuitable or fails."""
    candidate = check_suitable(settings, model, is_large=is_large)
    reserve_space_for_footage(settings)
    hub.fetch(model := candidate.model)
    selftest.forget(model)
    if find_server(settings.data):  # There may not be memory for a second model.
        log.warning("serve will test it at its next use, and gatepost doctor will show the result.")
    elif (found := selftest.run_once(Engine(candidate.model, candidate.options))) != selftest.PASSED:
        raise ModelError(f"Model {model} failed its self-test: {found}")


def _small_models(settings: Settings) -> list[str]:
    """Lists the embedder, and the detector unless the owner has their own."""
    return [siglip.MODEL] if settings.detector else [siglip.MODEL, detr.MODEL]


def _note(plan: ModelPlan, ranking: Ranking) -> str:
    """Says whether a model would work on this machine."""
    entry = plan.entry
    if plan.shortfall_bytes:
        return f"it needs {gigabytes(plan.shortfall_bytes)} more memory"
    if selftest.saved_result(Engine(entry.model, plan.options)) not in (None, selftest.PASSED):
        return _FAILED_SELF_TEST
    if plan.config.expert_cache:
        return "it fits if its experts stay on disk"
    return ranking.rejected.get(entry.model, "it fits")
