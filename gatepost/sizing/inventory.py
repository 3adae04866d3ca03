"""Tells which models there are, which are here, and which would do."""

import logging
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from gatepost.control.address import find_listener
from gatepost.remotes import needs_local_model
from gatepost.requests.models import ModelChoice
from gatepost.settings import Settings
from gatepost.sizing.candidates import line_up, size_up
from gatepost.sizing.disk import reserve_space_for_footage
from gatepost.sizing.plan import make_plan, owners_choice, owners_large_model, owners_model, read_site
from vlm_engine import Engine, ModelError, hub
from vlm_engine.graphs import detr, siglip
from vlm_engine.hub import builds, holdings
from vlm_engine.options import Candidate
from vlm_engine.planning.catalogue import CATALOGUE
from vlm_engine.planning.fitting import Fit, Ranking, Wishes, gigabytes
from vlm_engine.planning.lookup import full_name, look_up
from vlm_engine.planning.shape import UnknownShape
from vlm_engine.upkeep import selftest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Item:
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
    """A more capable model that suits this machine, and is downloaded only if it is chosen."""


def take_inventory(settings: Settings) -> list[Item]:
    """It needs no network."""
    site = read_site(settings)
    wishes = Wishes(kv=settings.kv)
    ranking = site.rank(wishes)
    notes = {entry.model: _note(site.fit(entry, wishes), ranking) for entry in CATALOGUE}
    sound = (fit.entry.model for fit in ranking.fits if "self-test" not in notes[fit.entry.model])
    wanted, large = owners_model(settings), owners_large_model(settings)
    in_use = {full_name(wanted) if wanted else next(sound, None), *_helpers(settings)}
    if not needs_local_model(settings):
        in_use = {*_helpers(settings)}
    elif large:
        in_use = {*needed_models(settings), full_name(large)}
    better = takewhile(lambda model: model not in in_use or model == site.large_model, notes)
    offered = {fit.entry.model for fit in ranking.offered}.intersection(better) - in_use

    def item(model: str, role: str, size: int | None = None, *, has_run: bool) -> Item:
        on_disk = holdings.holding(model).num_bytes
        is_cached, note = hub.is_cached(model), notes.get(model, "")
        return Item(model, role, model in in_use, is_cached, size, on_disk, has_run, note, model in offered)

    items = [
        item(e.model, "vision" if e.sees else "text", e.download_bytes, has_run=e.has_run) for e in CATALOGUE
    ]
    items += [item(siglip.MODEL, "search", has_run=True), item(detr.MODEL, "detection", has_run=True)]
    others = {*holdings.held_models(), *filter(None, in_use)} - {each.model for each in items}
    return items + [item(model, "your own", has_run=False) for model in sorted(others)]


def needed_models(settings: Settings) -> list[str]:
    if not needs_local_model(settings):
        return _helpers(settings)
    lineup = line_up(settings)
    extras = [lineup.first.options.draft_model, lineup.large.model if lineup.large else None]
    return [lineup.first.model, *filter(None, extras), *_helpers(settings)]


def pull_model(settings: Settings, model: str) -> Path:
    """Downloads it if it fits the memory and the disk, or reads all of it and mends what is damaged."""
    reserve_space_for_footage(settings)
    if model not in (siglip.MODEL, detr.MODEL, settings.draft_model) and not hub.is_downloaded(model):
        try:
            make_plan(replace(read_site(settings), is_alone=True), look_up(model), Wishes())
        except UnknownShape as error:
            log.warning("%s. It may not fit in this machine's memory.", error)
    was_damaged = hub.find_damage(model, is_thorough=True)
    folder = hub.fetch(model)
    damaged_builds = holdings.damaged_builds(model)
    for each, fault in damaged_builds.items():
        log.warning("%s will be built again at its next use: %s", each.name, fault)
        builds.discard(each)
    if was_damaged or damaged_builds:
        selftest.forget(model)
    return folder


def suitable(settings: Settings, model: str, *, is_large: bool) -> Candidate:
    """Raises `ModelError` unless it fits and can see. A large one must fit beside the usual, blind or not."""
    if is_large:
        large = size_up(read_site(settings), owners_choice(settings), model).large
        assert large
        return large
    candidate = size_up(read_site(settings), ModelChoice(model=model, kv=settings.kv)).first
    try:
        if not look_up(model).sees:
            raise ModelError(
                f"{model} reads text only, so it cannot describe events. Try it with generate --model"
            )
    except UnknownShape as error:
        log.debug("Only loading will tell whether it sees: %s", error)
    return candidate


def try_out(settings: Settings, model: str, *, is_large: bool = False) -> None:
    """Raises `ModelError` unless it is suitable, downloads and passes its self-test."""
    candidate = suitable(settings, model, is_large=is_large)
    reserve_space_for_footage(settings)
    hub.fetch(model := candidate.model)
    selftest.forget(model)
    if find_listener(settings.data):  # There may be no room for two models.
        log.warning("serve will test it at its next use, and gatepost doctor will show how that went.")
    elif (found := selftest.verdict(Engine(candidate.model, candidate.options))) != selftest.PASSED:
        raise ModelError(f"Model {model} failed its self-test: {found}")


def _helpers(settings: Settings) -> list[str]:
    return [siglip.MODEL] if settings.detector else [siglip.MODEL, detr.MODEL]


def _note(fit: Fit, ranking: Ranking) -> str:
    entry = fit.entry
    if fit.lacking_bytes:
        return f"it needs {gigabytes(fit.lacking_bytes)} more memory"
    if selftest.known_verdict(Engine(entry.model, fit.options)) not in (None, selftest.PASSED):
        return "it failed its self-test"
    if fit.setup.expert_cache:
        return "it fits if its experts stay on disk"
    return ranking.passed_over.get(entry.model, "it fits")
