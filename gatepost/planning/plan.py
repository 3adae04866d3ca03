"""Makes the memory plan, selects the models to load from it, and explains it."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field, replace
from itertools import count

from camera.config import CameraRegistry
from camera.errors import CameraConfigError
from gatepost.planning.budget import (
    GB,
    GPU_RESERVE_SHARE,
    MAX_DEFAULT_DOWNLOAD,
    MAX_FALLBACK_DOWNLOAD,
    MB,
    MIN_CAMERAS,
    OTHER_MODELS_DOWNLOAD,
    MemoryBudget,
    divide_memory,
    footage_reserve,
)
from gatepost.planning.model_choice import ModelChoice
from gatepost.settings import Settings, WorkerSettings
from vlm_engine import DoesNotFit, ModelError, NoDiskSpace, Options, hub
from vlm_engine.config import MlxLimits, ModelCandidate
from vlm_engine.hub.cache import downloads_folder
from vlm_engine.hub.models import disk_usage
from vlm_engine.planning.catalog import CATALOG, CatalogEntry, full_name, look_up, look_up_weight_bytes
from vlm_engine.planning.costs import EMBEDDINGS_BYTES, RunPath, expert_bytes
from vlm_engine.planning.host import HostResources, read_host
from vlm_engine.planning.planner import (
    IMAGE_SIDES,
    MAX_CACHE_SHARE,
    MAX_FRAME_S,
    Constraints,
    DownloadState,
    ModelPlan,
    Ranking,
    gigabytes,
    plan_model,
    rank_models,
)
from vlm_engine.planning.spec import UnknownModelSpec

log = logging.getLogger(__name__)

MAX_LARGE_SHARE = 2 / 3
"""Of the engine's budget, the most that the usual model makes way for."""

# MERGED
# Puts the host, the budget and the owner's wishes together into a plan.


@dataclass(frozen=True)
class PlanInputs:
    """What there is to plan for."""

    host: HostResources
    num_cameras: int
    taken_bytes: int = 0
    """By a model that stays loaded meanwhile."""
    is_alone: bool = False
    """Only the VLM runs, as for `generate` with no `serve`."""
    large_model: str | None = None
    """The owner's second model. That it is on the disk is no reason to make it the usual one too."""

    @property
    def budget(self) -> MemoryBudget:
        return divide_memory(self.host.memory_bytes, self.num_cameras)

    def plan_model(self, entry: CatalogEntry, wishes: Constraints) -> ModelPlan:
        return plan_model(entry, self._host_left, self._engine_bytes, wishes)

    def rank(self, wishes: Constraints) -> Ranking:
        downloads = DownloadState(
            MAX_DEFAULT_DOWNLOAD - OTHER_MODELS_DOWNLOAD,
            lambda model: model != self.large_model and hub.is_downloaded(model),
            lambda model: disk_usage(model).num_bytes,
        )
        return rank_models(CATALOG, self._host_left, self._engine_bytes, wishes, downloads)

    @property
    def _host_left(self) -> HostResources:
        if not (gpu_bytes := self.host.gpu_bytes):
            return self.host
        reserve = math.ceil(GPU_RESERVE_SHARE * gpu_bytes)
        return replace(self.host, gpu_bytes=max(1, gpu_bytes - self.taken_bytes), gpu_reserve_bytes=reserve)

    @property
    def _engine_bytes(self) -> int:
        if self.is_alone:
            return self.budget.usable + EMBEDDINGS_BYTES  # Every footprint counts them, and they never load.
        return self.budget.engine - self.taken_bytes

    def with_memory(self, memory_bytes: int) -> PlanInputs:
        return replace(self, host=self.host.with_memory(memory_bytes))


@dataclass(frozen=True)
class Plan:
    inputs: PlanInputs
    main: ModelPlan
    fallbacks: list[ModelPlan]
    rejected: dict[str, str]
    """The more capable models, and why each was not chosen. It is empty if the owner chose."""
    large: ModelPlan | None = None
    offered: list[ModelPlan] = field(default_factory=list)
    """More capable models that suit the machine, and are downloaded only if the owner chooses one."""

    @property
    def large_bytes(self) -> int:
        return self.large.footprint.added if self.large else 0

    @property
    def peak_bytes(self) -> int:
        return self.inputs.budget.outside_engine + self.main.footprint.total + self.large_bytes


def read_plan_inputs(settings: Settings) -> PlanInputs:
    host = read_host().with_memory(settings.memory) if settings.memory else read_host()
    if isinstance(settings, WorkerSettings):
        return PlanInputs(host, 0)
    try:
        num_cameras = sum(not camera.is_folder for camera in CameraRegistry(settings.data).cameras())
    except CameraConfigError as error:
        log.warning("Planning for %d cameras: %s", MIN_CAMERAS, error)
        num_cameras = 0
    host = replace(host, disk_reserve_bytes=footage_reserve(settings).on_disk_of(downloads_folder()))
    large = settings.large_model
    return PlanInputs(host, max(num_cameras, MIN_CAMERAS), large_model=large and full_name(large))


def configured_choice(settings: Settings) -> ModelChoice:
    return ModelChoice(model=settings.model, draft=settings.draft_model, kv=settings.kv)


def constraints_for(choice: ModelChoice) -> Constraints:
    draft_bytes = look_up_weight_bytes(choice.draft) if choice.draft else 0
    expert_cache = choice.expert_cache_mb and choice.expert_cache_mb * MB
    return Constraints(choice.bits, choice.draft, draft_bytes, choice.kv or "off", expert_cache)


def make_plan(site: PlanInputs, entry: CatalogEntry | None, wishes: Constraints) -> Plan:
    """For `entry`, or else for the best model that suits. Raises `DoesNotFit` or `NoDiskSpace`."""
    # A drafter is trained for one model, so no stand-in can use it.
    ranking = site.rank(Constraints(wishes.bits, kv=wishes.kv))
    if entry is None and not ranking.usable:
        raise _nothing_fits(site, ranking, wishes)
    fit = site.plan_model(entry or ranking.usable[0].entry, wishes)
    if fit.shortfall_bytes:
        raise _does_not_fit(site, fit, ranking, wishes)
    if wishes.bits not in (None, fit.config.bits):
        log.warning("%s keeps its own weights: it is quantized already, or on the slow path", fit.entry.model)
    if wishes.kv not in ("auto", fit.options.kv):
        log.warning("%s", fit.kv_reason)
    order = [each.model for each in CATALOG]
    place = order.index(fit.entry.model) if fit.entry.model in order else -1
    lesser = [each for each in ranking.usable if order.index(each.entry.model) > place]
    offered = [each for each in ranking.offered if order.index(each.entry.model) < place]
    better = {model: why for model, why in ranking.rejected.items() if order.index(model) < place}
    return Plan(site, fit, _fallbacks(fit, lesser), {} if entry else better, offered=offered)


def _fallbacks(fit: ModelPlan, lesser: list[ModelPlan]) -> list[ModelPlan]:
    """Stand-ins for a model that fails: those that are downloaded already, and at most one small download.

    That one is a model that this project has run, since a whole untried family may share the fault.
    """
    largest = max(fit.entry.download_bytes, MAX_FALLBACK_DOWNLOAD)
    here = [e for e in lesser if e.entry.download_bytes <= largest and hub.is_downloaded(e.entry.model)]
    small = [e for e in lesser if e.entry.download_bytes <= MAX_FALLBACK_DOWNLOAD and e.entry.is_tested]
    return here if any(each in here for each in small) else here + small[:1]


def make_plan_with_large(
    site: PlanInputs, entry: CatalogEntry | None, wishes: Constraints, large: CatalogEntry
) -> Plan:
    """As `make_plan`, with room for both at once, so that an alert never waits for a model to load."""
    site = replace(site, large_model=large.model)
    wished = Constraints(kv=wishes.kv, expert_cache=wishes.expert_cache)
    wishes = replace(wishes, expert_cache=None)
    room = min(site.plan_model(large, wished).footprint.added, int(MAX_LARGE_SHARE * site.budget.engine))
    try:
        usual = make_plan(replace(site, taken_bytes=room), entry, wishes)
    except DoesNotFit as error:
        log.debug("The large model gets only what the usual one leaves: %s", error)
        usual = make_plan(site, entry, wishes)
    fit = replace(site, taken_bytes=usual.main.footprint.added).plan_model(large, wished)
    if fit.shortfall_bytes:
        raise DoesNotFit(
            f"{large.model} does not fit in {_describe_memory(site)}, beside {usual.main.entry.model}: "
            f"it lacks {gigabytes(fit.shortfall_bytes)}."
        )
    usual = replace(
        usual, fallbacks=_refit_fallbacks(usual, replace(site, taken_bytes=fit.footprint.added), wishes)
    )
    if own := fit.options.mlx_limits:  # They bind the whole process, whichever model sets them.
        beside = usual.main.footprint.in_mlx
        limits = MlxLimits(own.memory + beside, own.wired + beside, own.cache)
        fit, first, *others = (
            replace(each, options=replace(each.options, mlx_limits=limits))
            for each in (fit, usual.main, *usual.fallbacks)
        )
        usual = replace(usual, main=first, fallbacks=others)
    return replace(usual, inputs=site, large=fit)


def _refit_fallbacks(plan: Plan, site: PlanInputs, wishes: Constraints) -> list[ModelPlan]:
    """They get no more room than the large model has left."""
    fits = (site.plan_model(each.entry, Constraints(wishes.bits, kv=wishes.kv)) for each in plan.fallbacks)
    return [each for each in fits if not (each.shortfall_bytes or each.config.expert_cache)]


def _does_not_fit(site: PlanInputs, fit: ModelPlan, ranking: Ranking, wishes: Constraints) -> DoesNotFit:
    instead = f", and {ranking.usable[0].entry.model} would fit here" if ranking.usable else ""
    return DoesNotFit(
        f"{fit.entry.model} does not fit in {_describe_memory(site)}: "
        f"it lacks {gigabytes(fit.shortfall_bytes)}. "
        f"It would fit in {_min_memory_gb(site, fit.entry, wishes)} GB{instead}."
    )


def _nothing_fits(site: PlanInputs, ranking: Ranking, wishes: Constraints) -> DoesNotFit | NoDiskSpace:
    smallest = min((entry for entry in CATALOG if entry.has_vision), key=lambda entry: entry.spec.parameters)
    if smallest.model in ranking.no_disk_space:
        return NoDiskSpace(
            f"No model can be downloaded: the disk of {downloads_folder()} has "
            f"{site.host.free_disk_bytes / GB:.1f} GB free. The smallest is {smallest.model}, and "
            f"{ranking.rejected[smallest.model]}."
        )
    if site.plan_model(smallest, wishes).shortfall_bytes:
        why = f"it would fit in {_min_memory_gb(site, smallest, wishes)} GB"
    else:
        why = ranking.rejected[smallest.model]
    return DoesNotFit(
        f"No model fits in {_describe_memory(site)}. The smallest is {smallest.model}, and {why}."
    )


def _describe_memory(site: PlanInputs) -> str:
    cameras = "" if site.is_alone else f" with {site.num_cameras} cameras"
    beside = ", beside the model that serve has loaded" if site.taken_bytes else ""
    return f"{site.host.memory_bytes / GB:.3g} GB of memory{cameras}{beside}"


def _min_memory_gb(site: PlanInputs, entry: CatalogEntry, wishes: Constraints) -> int:
    sizes = count(max(1, site.plan_model(entry, wishes).footprint.weights // GB))
    return next(gb for gb in sizes if not site.with_memory(gb * GB).plan_model(entry, wishes).shortfall_bytes)


# MERGED
# Turns plans into models that can be loaded, with the options that keep them within the budget.


@dataclass(frozen=True)
class ModelSelection:
    candidates: dict[ModelCandidate, int]
    """The model and its stand-ins, in order, with the bytes that each would add to the process."""
    large: ModelCandidate | None = None
    large_bytes: int = 0
    large_has_vision: bool = False
    large_failure: ModelError | None = None
    """Why the owner's large model is left out."""

    @property
    def first(self) -> ModelCandidate:
        return next(iter(self.candidates))


def select_configured_models(settings: Settings) -> ModelSelection:
    """What the owner asked for. A drafter or a large model that cannot be used costs only itself."""
    site, choice, large = (
        read_plan_inputs(settings),
        configured_choice(settings),
        settings.large_model,
    )
    plain = choice.model_copy(update={"draft": None})
    lineup = select_models(site, plain)
    try:
        lineup = select_models(site, plain, large) if large else lineup
    except ModelError as error:
        log.warning("Going on without the large model: %s", error)
        lineup, large = replace(lineup, large_failure=type(error)(str(error))), None
    try:
        if choice.draft:
            drafted = select_models(site, choice, large)
            usual = {drafted.first: drafted.candidates[drafted.first]} | lineup.candidates
            return replace(drafted, candidates=usual, large_failure=lineup.large_failure)
    except ModelError as error:
        log.warning("Going on without the drafter: %s", error)
    return lineup


def plan_for(site: PlanInputs, choice: ModelChoice, large: str | None = None) -> Plan:
    entry, wishes = look_up(choice.model) if choice.model else None, constraints_for(choice)
    return (
        make_plan_with_large(site, entry, wishes, look_up(large)) if large else make_plan(site, entry, wishes)
    )


def select_models(site: PlanInputs, choice: ModelChoice, large: str | None = None) -> ModelSelection:
    try:
        plan = plan_for(site, choice, large)
    except UnknownModelSpec as error:
        if large:  # Two models that nobody has counted could take all the memory there is.
            raise
        log.warning("%s. It will run without a memory plan.", error)
        options = Options(
            weight_bits=choice.bits,
            draft_model=choice.draft,
            kv=choice.kv or "off",
            expert_cache_bytes=choice.expert_cache_mb and choice.expert_cache_mb * MB,
        )
        return ModelSelection({ModelCandidate(full_name(choice.model or ""), options): 0})
    usual = {fit.candidate: fit.footprint.added for fit in (plan.main, *plan.fallbacks)}
    if plan.large is None:
        return ModelSelection(usual)
    return ModelSelection(usual, plan.large.candidate, plan.large_bytes, plan.large.entry.has_vision)


def is_slow(site: PlanInputs, model: str) -> bool:
    try:
        return site.plan_model(look_up(model), Constraints()).config.path is RunPath.SLOW
    except UnknownModelSpec:
        return not site.host.gpu_bytes


# MERGED
# Says why a plan is as it is.


def explain_plan(made: Plan) -> list[str]:
    fit, setup, host = made.main, made.main.config, made.inputs.host
    kept = host.memory_bytes - made.inputs.budget.usable
    reasons = [f"Of {host.memory_bytes / GB:.3g} GB, the system and other programs keep {kept / GB:.2g} GB."]
    if host.gpu_bytes:
        needed = sum(each.footprint.in_mlx for each in (fit, made.large) if each)
        reasons.append(f"The GPU may hold {host.gpu_bytes / GB:.1f} GB, and needs {needed / GB:.1f}.")
        if needed > (1 - GPU_RESERVE_SHARE) * host.gpu_bytes:
            reasons.append("That leaves less than a fifth for other programs, so a smaller model is safer.")
    sizes = {each.entry.model: f" ({each.entry.download_bytes / GB:.1f} GB)" for each in made.offered}
    reasons += [f"Not {model}{sizes.get(model, '')}: {why}." for model, why in made.rejected.items()]
    if fit.config.expert_cache:
        reasons.append(_explain_streaming(fit))
    if fit.options.weight_bits == 4:
        reasons.append("The weights are 4 bits wide, which costs some quality.")
    if setup.spec.vision and not setup.spec.vision.fixed_side and setup.image_side < max(IMAGE_SIDES):
        reasons.append("Larger pictures would take too much memory or time.")
    if setup.context_tokens < setup.spec.max_context:
        reasons.append(
            f"The context is cut from {setup.spec.max_context:,} tokens, to keep the caches within "
            f"{MAX_CACHE_SHARE:.0%} of the engine's budget and within what the weights leave."
        )
    reasons.append(fit.kv_reason)
    if fit.frame_s > MAX_FRAME_S:
        reasons.append("It is slow here, so descriptions will fall behind a busy camera.")
    if not fit.entry.has_vision:
        reasons.append("It reads text only, so it cannot describe events.")
    if not fit.entry.is_tested:
        reasons.append("This project has not run this model, so its figures are estimates from its config.")
    return reasons + (_explain_large(made.large) if made.large else [])


def _explain_large(fit: ModelPlan) -> list[str]:
    reasons = [f"Room is kept for {fit.entry.model}, which is loaded for questions and scheduled work."]
    if fit.config.expert_cache:
        reasons.append(_explain_streaming(fit))
    if not fit.entry.has_vision:
        reasons.append("It reads text only, so the usual model answers about pictures.")
    return reasons


def _explain_streaming(fit: ModelPlan) -> str:
    experts = expert_bytes(fit.config)
    return (
        f"Its {experts / GB:.1f} GB of experts stay on disk, with {fit.footprint.expert_cache / experts:.0%} "
        "of them cached. Each prompt reads nearly all the rest, so keep it on an SSD."
    )
