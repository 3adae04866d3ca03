"""Puts the host, the budget and the owner's wishes together into a plan."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field, replace
from itertools import count

from camera.live.roster import Roster, RosterError
from gatepost.requests.models import ModelChoice
from gatepost.settings import Settings, WorkerSettings
from gatepost.sizing.budget import (
    GB,
    GPU_RESERVE_SHARE,
    LEAST_CAMERAS,
    MAX_DEFAULT_DOWNLOAD,
    MAX_STAND_IN_DOWNLOAD,
    MB,
    OTHER_MODELS_DOWNLOAD,
    Budget,
    divide,
)
from gatepost.sizing.choice import chosen_model
from gatepost.sizing.disk import footage_reserve
from vlm_engine import DoesNotFit, NoDiskSpace, hub
from vlm_engine.hub.holdings import holding
from vlm_engine.hub.layout import downloads_folder
from vlm_engine.options import MlxLimits
from vlm_engine.planning.catalogue import CATALOGUE, Entry
from vlm_engine.planning.costs import EMBEDDINGS_BYTES
from vlm_engine.planning.fitting import DownloadState, Fit, Ranking, Wishes, fit_model, gigabytes, rank
from vlm_engine.planning.host import Host, read_host
from vlm_engine.planning.lookup import full_name, weight_bytes

MOST_LARGE_SHARE = 2 / 3
"""Of the engine's budget, the most that the usual model makes way for."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    """What there is to plan for."""

    host: Host
    num_cameras: int
    taken_bytes: int = 0
    """By a model that stays loaded meanwhile."""
    is_alone: bool = False
    """Only the VLM runs, as for `generate` with no `serve`."""
    large_model: str | None = None
    """The owner's second model. That it is on the disk is no reason to make it the usual one too."""

    @property
    def budget(self) -> Budget:
        return divide(self.host.memory_bytes, self.num_cameras)

    def fit(self, entry: Entry, wishes: Wishes) -> Fit:
        return fit_model(entry, self._host_left, self._engine_bytes, wishes)

    def rank(self, wishes: Wishes) -> Ranking:
        downloads = DownloadState(
            MAX_DEFAULT_DOWNLOAD - OTHER_MODELS_DOWNLOAD,
            lambda model: model != self.large_model and hub.is_downloaded(model),
            lambda model: holding(model).num_bytes,
        )
        return rank(CATALOGUE, self._host_left, self._engine_bytes, wishes, downloads)

    @property
    def _host_left(self) -> Host:
        if not (gpu_bytes := self.host.gpu_bytes):
            return self.host
        reserve = math.ceil(GPU_RESERVE_SHARE * gpu_bytes)
        return replace(self.host, gpu_bytes=max(1, gpu_bytes - self.taken_bytes), gpu_reserve_bytes=reserve)

    @property
    def _engine_bytes(self) -> int:
        if self.is_alone:
            return self.budget.usable + EMBEDDINGS_BYTES  # Every footprint counts them, and they never load.
        return self.budget.engine - self.taken_bytes

    def with_memory(self, memory_bytes: int) -> Site:
        return replace(self, host=self.host.with_memory(memory_bytes))


@dataclass(frozen=True)
class Plan:
    site: Site
    fit: Fit
    fallbacks: list[Fit]
    passed_over: dict[str, str]
    """The more capable models, and why each was not chosen. It is empty if the owner chose."""
    large: Fit | None = None
    offered: list[Fit] = field(default_factory=list)
    """More capable models that suit the machine, and are downloaded only if the owner chooses one."""

    @property
    def large_bytes(self) -> int:
        return self.large.footprint.added if self.large else 0

    @property
    def peak_bytes(self) -> int:
        return self.site.budget.outside_engine + self.fit.footprint.total + self.large_bytes


def read_site(settings: Settings) -> Site:
    host = read_host().with_memory(settings.memory) if settings.memory else read_host()
    if isinstance(settings, WorkerSettings):
        return Site(host, 0)
    try:
        num_cameras = sum(not camera.is_folder for camera in Roster(settings.data).cameras())
    except RosterError as error:
        log.warning("Planning for %d cameras: %s", LEAST_CAMERAS, error)
        num_cameras = 0
    host = replace(host, disk_reserve_bytes=footage_reserve(settings).on_disk_of(downloads_folder()))
    large = owners_large_model(settings)
    return Site(host, max(num_cameras, LEAST_CAMERAS), large_model=large and full_name(large))


def owners_model(settings: Settings) -> str | None:
    return settings.model or chosen_model(settings.data)


def owners_large_model(settings: Settings) -> str | None:
    return settings.large_model or chosen_model(settings.data, is_large=True)


def owners_choice(settings: Settings) -> ModelChoice:
    return ModelChoice(model=owners_model(settings), draft=settings.draft_model, kv=settings.kv)


def wishes_for(choice: ModelChoice) -> Wishes:
    draft_bytes = weight_bytes(choice.draft) if choice.draft else 0
    expert_cache = choice.expert_cache_mb and choice.expert_cache_mb * MB
    return Wishes(choice.bits, choice.draft, draft_bytes, choice.kv or "off", expert_cache)


def make_plan(site: Site, entry: Entry | None, wishes: Wishes) -> Plan:
    """For `entry`, or else for the best model that suits. Raises `DoesNotFit` or `NoDiskSpace`."""
    # A drafter is trained for one model, so no stand-in can use it.
    ranking = site.rank(Wishes(wishes.bits, kv=wishes.kv))
    if entry is None and not ranking.fits:
        raise _refuse_all(site, ranking, wishes)
    fit = site.fit(entry or ranking.fits[0].entry, wishes)
    if fit.lacking_bytes:
        raise _refuse(site, fit, ranking, wishes)
    if wishes.bits not in (None, fit.setup.bits):
        log.warning("%s keeps its own weights: it is quantized already, or on the slow path", fit.entry.model)
    if wishes.kv not in ("auto", fit.options.kv):
        log.warning("%s", fit.kv_reason)
    order = [each.model for each in CATALOGUE]
    place = order.index(fit.entry.model) if fit.entry.model in order else -1
    lesser = [each for each in ranking.fits if order.index(each.entry.model) > place]
    offered = [each for each in ranking.offered if order.index(each.entry.model) < place]
    better = {model: why for model, why in ranking.passed_over.items() if order.index(model) < place}
    return Plan(site, fit, _fallbacks(fit, lesser), {} if entry else better, offered=offered)


def _fallbacks(fit: Fit, lesser: list[Fit]) -> list[Fit]:
    """Stand-ins for a model that fails: those that are downloaded already, and at most one small download.

    That one is a model that this project has run, since a whole untried family may share the fault.
    """
    largest = max(fit.entry.download_bytes, MAX_STAND_IN_DOWNLOAD)
    here = [e for e in lesser if e.entry.download_bytes <= largest and hub.is_downloaded(e.entry.model)]
    small = [e for e in lesser if e.entry.download_bytes <= MAX_STAND_IN_DOWNLOAD and e.entry.has_run]
    return here if any(each in here for each in small) else here + small[:1]


def make_plan_for_two(site: Site, entry: Entry | None, wishes: Wishes, large: Entry) -> Plan:
    """As `make_plan`, with room for both at once, so that an alert never waits for a model to load."""
    site = replace(site, large_model=large.model)
    wished = Wishes(kv=wishes.kv, expert_cache=wishes.expert_cache)
    wishes = replace(wishes, expert_cache=None)
    room = min(site.fit(large, wished).footprint.added, int(MOST_LARGE_SHARE * site.budget.engine))
    try:
        usual = make_plan(replace(site, taken_bytes=room), entry, wishes)
    except DoesNotFit as error:
        log.debug("The large model gets only what the usual one leaves: %s", error)
        usual = make_plan(site, entry, wishes)
    fit = replace(site, taken_bytes=usual.fit.footprint.added).fit(large, wished)
    if fit.lacking_bytes:
        raise DoesNotFit(
            f"{large.model} does not fit in {_described(site)}, beside {usual.fit.entry.model}: "
            f"it lacks {gigabytes(fit.lacking_bytes)}."
        )
    usual = replace(
        usual, fallbacks=_stand_ins(usual, replace(site, taken_bytes=fit.footprint.added), wishes)
    )
    if own := fit.options.mlx_limits:  # They bind the whole process, whichever model sets them.
        beside = usual.fit.footprint.in_mlx
        limits = MlxLimits(own.memory + beside, own.wired + beside, own.cache)
        fit, first, *others = (
            replace(each, options=replace(each.options, mlx_limits=limits))
            for each in (fit, usual.fit, *usual.fallbacks)
        )
        usual = replace(usual, fit=first, fallbacks=others)
    return replace(usual, site=site, large=fit)


def _stand_ins(plan: Plan, site: Site, wishes: Wishes) -> list[Fit]:
    """They get no more room than the large model has left."""
    fits = (site.fit(each.entry, Wishes(wishes.bits, kv=wishes.kv)) for each in plan.fallbacks)
    return [each for each in fits if not (each.lacking_bytes or each.setup.expert_cache)]


def _refuse(site: Site, fit: Fit, ranking: Ranking, wishes: Wishes) -> DoesNotFit:
    instead = f", and {ranking.fits[0].entry.model} would fit here" if ranking.fits else ""
    return DoesNotFit(
        f"{fit.entry.model} does not fit in {_described(site)}: it lacks {gigabytes(fit.lacking_bytes)}. "
        f"It would fit in {_least_memory_gb(site, fit.entry, wishes)} GB{instead}."
    )


def _refuse_all(site: Site, ranking: Ranking, wishes: Wishes) -> DoesNotFit | NoDiskSpace:
    smallest = min((entry for entry in CATALOGUE if entry.sees), key=lambda entry: entry.shape.parameters)
    if smallest.model in ranking.lacking_disk:
        return NoDiskSpace(
            f"No model can be downloaded: the disk of {downloads_folder()} has "
            f"{site.host.free_disk_bytes / GB:.1f} GB free. The smallest is {smallest.model}, and "
            f"{ranking.passed_over[smallest.model]}."
        )
    if site.fit(smallest, wishes).lacking_bytes:
        why = f"it would fit in {_least_memory_gb(site, smallest, wishes)} GB"
    else:
        why = ranking.passed_over[smallest.model]
    return DoesNotFit(f"No model fits in {_described(site)}. The smallest is {smallest.model}, and {why}.")


def _described(site: Site) -> str:
    cameras = "" if site.is_alone else f" with {site.num_cameras} cameras"
    beside = ", beside the model that serve has loaded" if site.taken_bytes else ""
    return f"{site.host.memory_bytes / GB:.3g} GB of memory{cameras}{beside}"


def _least_memory_gb(site: Site, entry: Entry, wishes: Wishes) -> int:
    sizes = count(max(1, site.fit(entry, wishes).footprint.weights // GB))
    return next(gb for gb in sizes if not site.with_memory(gb * GB).fit(entry, wishes).lacking_bytes)
