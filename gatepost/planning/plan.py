"""Makes the memory plan, selects the models to load from it, and explains it."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field, replace
from itertools import count

from camera.config import CameraRegistry
from camera.errors import CameraConfigError
from common.text import GB, MB, format_size
from gatepost.planning.budget import (
    GPU_RESERVE_SHARE,
    MAX_DEFAULT_DOWNLOAD,
    MAX_FALLBACK_DOWNLOAD,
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
from vlm_engine.planning.catalog import (
    CATALOG,
    CatalogEntry,
    find_entry,
    full_name,
    look_up,
    look_up_weight_bytes,
)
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
"""The largest share of the engine's budget that the main model gives up for the large model."""


@dataclass(frozen=True)
class PlanInputs:
    """The host and the load that a plan is made for."""

    host: HostResources
    num_cameras: int
    taken_bytes: int = 0
    """The memory of another model that stays loaded."""
    is_alone: bool = False
    """Whether only the VLM runs, as for `gatepost generate` without a server."""
    large_model: str | None = None
    """The owner's second model. Being downloaded does not make it a candidate for the main model."""

    @property
    def budget(self) -> MemoryBudget:
        return divide_memory(self.host.memory_bytes, self.num_cameras)

    def plan_model(self, entry: CatalogEntry, constraints: Constraints) -> ModelPlan:
        return plan_model(entry, self._host_left, self._engine_bytes, constraints)

    def rank(self, constraints: Constraints) -> Ranking:
        downloads = DownloadState(
            MAX_DEFAULT_DOWNLOAD - OTHER_MODELS_DOWNLOAD,
            lambda model: model != self.large_model and hub.is_downloaded(model),
            lambda model: disk_usage(model).num_bytes,
        )
        return rank_models(CATALOG, self._host_left, self._engine_bytes, constraints, downloads)

    @property
    def _host_left(self) -> HostResources:
        if not (gpu_bytes := self.host.gpu_bytes):
            return self.host
        reserve = math.ceil(GPU_RESERVE_SHARE * gpu_bytes)
        return replace(self.host, gpu_bytes=max(1, gpu_bytes - self.taken_bytes), gpu_reserve_bytes=reserve)

    @property
    def _engine_bytes(self) -> int:
        if self.is_alone:  # Footprints include the embedder, which is unused here.
            return self.budget.usable + EMBEDDINGS_BYTES
        return self.budget.engine - self.taken_bytes

    def with_memory(self, memory_bytes: int) -> PlanInputs:
        return replace(self, host=self.host.with_memory(memory_bytes))


@dataclass(frozen=True)
class Plan:
    """The models to run on a host, and how."""

    inputs: PlanInputs
    main: ModelPlan
    fallbacks: list[ModelPlan]
    rejected: dict[str, str]
    """Why each more capable model was not chosen. It is empty if the owner chose the model."""
    large: ModelPlan | None = None
    offered: list[ModelPlan] = field(default_factory=list)
    """More capable models that suit the machine, but are downloaded only if the owner chooses one."""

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
    """Returns the model and options that the settings ask for."""
    return ModelChoice(model=settings.model, draft=settings.draft_model, kv=settings.kv)


def make_plan(inputs: PlanInputs, entry: CatalogEntry | None, constraints: Constraints) -> Plan:
    """Plans for `entry`, or else for the best model that suits. Raises `DoesNotFit` or `NoDiskSpace`."""
    # A draft model is trained for one model, so fallbacks are ranked without it.
    ranking = inputs.rank(Constraints(constraints.bits, kv=constraints.kv))
    if entry is None and not ranking.usable:
        raise _nothing_fits(inputs, ranking, constraints)
    main = inputs.plan_model(entry or ranking.usable[0].entry, constraints)
    if main.shortfall_bytes:
        raise _does_not_fit(inputs, main, ranking, constraints)
    if constraints.bits not in (None, main.config.bits):
        log.warning("%s ignores --bits: it is already quantized, or on the slow path", main.entry.model)
    if constraints.kv not in ("auto", main.options.kv):
        log.warning("%s", main.kv_reason)
    order = [each.model for each in CATALOG]
    position = order.index(main.entry.model) if main.entry.model in order else -1
    weaker = [each for each in ranking.usable if order.index(each.entry.model) > position]
    offered = [each for each in ranking.offered if order.index(each.entry.model) < position]
    better = {model: why for model, why in ranking.rejected.items() if order.index(model) < position}
    return Plan(inputs, main, _fallbacks(main, weaker), {} if entry else better, offered=offered)


def _fallbacks(main: ModelPlan, weaker: list[ModelPlan]) -> list[ModelPlan]:
    """Chooses fallbacks: the weaker models that are already downloaded, and at most one small download.

    That download is a model that this project has tested, since a whole untested family may fail in the same
    way.
    """
    largest = max(main.entry.download_bytes, MAX_FALLBACK_DOWNLOAD)
    downloaded = [e for e in weaker if e.entry.download_bytes <= largest and hub.is_downloaded(e.entry.model)]
    small = [e for e in weaker if e.entry.download_bytes <= MAX_FALLBACK_DOWNLOAD and e.entry.is_tested]
    return downloaded if any(each in downloaded for each in small) else downloaded + small[:1]


def make_plan_with_large(
    inputs: PlanInputs, entry: CatalogEntry | None, constraints: Constraints, large_entry: CatalogEntry
) -> Plan:
    """Like `make_plan`, with memory for a large model too, so that an alert never waits for a model swap."""
    inputs = replace(inputs, large_model=large_entry.model)
    for_large = Constraints(kv=constraints.kv, expert_cache=constraints.expert_cache)
    constraints = replace(constraints, expert_cache=None)
    wanted_bytes = inputs.plan_model(large_entry, for_large).footprint.added
    reserved_bytes = min(wanted_bytes, int(MAX_LARGE_SHARE * inputs.budget.engine))
    try:
        plan = make_plan(replace(inputs, taken_bytes=reserved_bytes), entry, constraints)
    except DoesNotFit as error:
        log.debug("The large model gets only what the main one leaves: %s", error)
        plan = make_plan(inputs, entry, constraints)
    main = plan.main
    large = replace(inputs, taken_bytes=main.footprint.added).plan_model(large_entry, for_large)
    if large.shortfall_bytes:
        raise DoesNotFit(
            f"{large_entry.model} does not fit in {_describe_memory(inputs)}, beside {main.entry.model}: "
            f"it needs {gigabytes(large.shortfall_bytes)} more."
        )
    fallbacks = _refit_fallbacks(plan, replace(inputs, taken_bytes=large.footprint.added), constraints)
    if own := large.options.mlx_limits:  # They apply to the whole process, so they must cover both models.
        limits = MlxLimits(own.memory + main.footprint.in_mlx, own.wired + main.footprint.in_mlx, own.cache)
        large, main, *fallbacks = (
            replace(each, options=replace(each.options, mlx_limits=limits))
            for each in (large, main, *fallbacks)
        )
    return replace(plan, inputs=inputs, main=main, fallbacks=fallbacks, large=large)


def _refit_fallbacks(plan: Plan, inputs: PlanInputs, constraints: Constraints) -> list[ModelPlan]:
    """Plans the fallbacks again within the memory that the large model leaves."""
    refitted = (
        inputs.plan_model(each.entry, Constraints(constraints.bits, kv=constraints.kv))
        for each in plan.fallbacks
    )
    return [each for each in refitted if not (each.shortfall_bytes or each.config.expert_cache)]


def _does_not_fit(
    inputs: PlanInputs, main: ModelPlan, ranking: Ranking, constraints: Constraints
) -> DoesNotFit:
    instead = f", and {ranking.usable[0].entry.model} would fit here" if ranking.usable else ""
    return DoesNotFit(
        f"{main.entry.model} does not fit in {_describe_memory(inputs)}: "
        f"it needs {gigabytes(main.shortfall_bytes)} more. "
        f"It would fit in {_min_memory_gb(inputs, main.entry, constraints)} GB{instead}."
    )


def _nothing_fits(inputs: PlanInputs, ranking: Ranking, constraints: Constraints) -> DoesNotFit | NoDiskSpace:
    smallest = min((entry for entry in CATALOG if entry.has_vision), key=lambda entry: entry.spec.parameters)
    if smallest.model in ranking.no_disk_space:
        return NoDiskSpace(
            f"No model can be downloaded: the disk of {downloads_folder()} has "
            f"{format_size(inputs.host.free_disk_bytes)} free. The smallest is {smallest.model}, and "
            f"{ranking.rejected[smallest.model]}."
        )
    if inputs.plan_model(smallest, constraints).shortfall_bytes:
        why = f"it would fit in {_min_memory_gb(inputs, smallest, constraints)} GB"
    else:
        why = ranking.rejected[smallest.model]
    return DoesNotFit(
        f"No model fits in {_describe_memory(inputs)}. The smallest is {smallest.model}, and {why}."
    )


def _describe_memory(inputs: PlanInputs) -> str:
    cameras = "" if inputs.is_alone else f" with {inputs.num_cameras} cameras"
    beside = ", beside the model that serve has loaded" if inputs.taken_bytes else ""
    return f"{format_size(inputs.host.memory_bytes)} of memory{cameras}{beside}"


def _min_memory_gb(inputs: PlanInputs, entry: CatalogEntry, constraints: Constraints) -> int:
    sizes = count(max(1, inputs.plan_model(entry, constraints).footprint.weights // GB))
    return next(
        gb for gb in sizes if not inputs.with_memory(gb * GB).plan_model(entry, constraints).shortfall_bytes
    )


@dataclass(frozen=True)
class ModelSelection:
    """The models to load, each with its options."""

    candidates: dict[ModelCandidate, int]
    """The main model and then its fallbacks, with the bytes that each would add to the process."""
    large: ModelCandidate | None = None
    large_bytes: int = 0
    large_has_vision: bool = False
    large_failure: ModelError | None = None
    """Why the owner's large model is left out."""

    @property
    def first(self) -> ModelCandidate:
        return next(iter(self.candidates))


def select_configured_models(settings: Settings) -> ModelSelection:
    """Selects the models that the settings ask for. An unusable draft or large model is left out."""
    inputs, choice, large = read_plan_inputs(settings), configured_choice(settings), settings.large_model
    without_draft = choice.model_copy(update={"draft": None})
    selection = select_models(inputs, without_draft)
    try:
        selection = select_models(inputs, without_draft, large) if large else selection
    except ModelError as error:
        log.warning("Continuing without the large model: %s", error)
        selection, large = replace(selection, large_failure=type(error)(str(error))), None
    try:
        if choice.draft:
            drafted = select_models(inputs, choice, large)
            candidates = {drafted.first: drafted.candidates[drafted.first]} | selection.candidates
            return replace(drafted, candidates=candidates, large_failure=selection.large_failure)
    except ModelError as error:
        log.warning("Continuing without the draft model: %s", error)
    return selection


def select_offline(settings: Settings, inputs: PlanInputs) -> ModelSelection:
    """Like `select_configured_models`, but asks the hub about neither the large model nor the draft model."""
    choice, large = ModelChoice(model=settings.model, kv=settings.kv), settings.large_model
    try:
        if large and (find_entry(large) or hub.is_cached(large)):
            return select_models(inputs, choice, large)
    except ModelError as error:
        log.debug("Leaving out the large model: %s", error)
    return select_models(inputs, choice)


def plan_for(inputs: PlanInputs, choice: ModelChoice, large: str | None = None) -> Plan:
    """Plans for models given by name."""
    entry = look_up(choice.model) if choice.model else None
    draft_bytes = look_up_weight_bytes(choice.draft) if choice.draft else 0
    expert_cache = choice.expert_cache_mb and choice.expert_cache_mb * MB
    constraints = Constraints(choice.bits, choice.draft, draft_bytes, choice.kv or "off", expert_cache)
    if large:
        return make_plan_with_large(inputs, entry, constraints, look_up(large))
    return make_plan(inputs, entry, constraints)


def select_models(inputs: PlanInputs, choice: ModelChoice, large: str | None = None) -> ModelSelection:
    """Selects the models for a choice. A main model of unknown size is selected without a plan."""
    try:
        plan = plan_for(inputs, choice, large)
    except UnknownModelSpec as error:
        if large:  # Two models of unknown size could exhaust the memory.
            raise
        log.warning("%s. It will run without a memory plan.", error)
        options = Options(
            weight_bits=choice.bits,
            draft_model=choice.draft,
            kv=choice.kv or "off",
            expert_cache_bytes=choice.expert_cache_mb and choice.expert_cache_mb * MB,
        )
        return ModelSelection({ModelCandidate(full_name(choice.model or ""), options): 0})
    candidates = {each.candidate: each.footprint.added for each in (plan.main, *plan.fallbacks)}
    if plan.large is None:
        return ModelSelection(candidates)
    return ModelSelection(candidates, plan.large.candidate, plan.large_bytes, plan.large.entry.has_vision)


def is_slow(inputs: PlanInputs, model: str) -> bool:
    """Returns whether a model would run on plain MLX on the CPU."""
    try:
        return inputs.plan_model(look_up(model), Constraints()).config.path is RunPath.SLOW
    except UnknownModelSpec:
        return not inputs.host.gpu_bytes


def explain_plan(plan: Plan) -> list[str]:
    """Returns the reasons for a plan, as sentences for the owner."""
    main, config, host = plan.main, plan.main.config, plan.inputs.host
    total, kept = format_size(host.memory_bytes), format_size(host.memory_bytes - plan.inputs.budget.usable)
    reasons = [f"Of {total}, the system and other programs keep {kept}."]
    if host.gpu_bytes:
        needed = sum(each.footprint.in_mlx for each in (main, plan.large) if each)
        reasons.append(f"The plan uses {format_size(needed)} of the GPU's {format_size(host.gpu_bytes)}.")
        if needed > (1 - GPU_RESERVE_SHARE) * host.gpu_bytes:
            reasons.append("That leaves less than a fifth for other programs, so a smaller model is safer.")
    sizes = {each.entry.model: f" ({format_size(each.entry.download_bytes)})" for each in plan.offered}
    reasons += [f"Not {model}{sizes.get(model, '')}: {why}." for model, why in plan.rejected.items()]
    if main.config.expert_cache:
        reasons.append(_explain_streaming(main))
    if main.options.weight_bits == 4:
        reasons.append("The weights are 4 bits wide, which costs some quality.")
    if config.spec.vision and not config.spec.vision.fixed_side and config.image_side < max(IMAGE_SIDES):
        reasons.append("Larger pictures would take too much memory or time.")
    if config.context_tokens < config.spec.max_context:
        reasons.append(
            f"The context is cut from {config.spec.max_context:,} tokens, to keep the caches within "
            f"{MAX_CACHE_SHARE:.0%} of the engine's budget and within what the weights leave."
        )
    reasons.append(main.kv_reason)
    if main.frame_s > MAX_FRAME_S:
        reasons.append("It is slow here, so descriptions will fall behind a busy camera.")
    if not main.entry.has_vision:
        reasons.append("It reads text only, so it cannot describe events.")
    if not main.entry.is_tested:
        reasons.append("This project has not run this model, so its figures are estimates from its config.")
    return reasons + (_explain_large(plan.large) if plan.large else [])


def _explain_large(large: ModelPlan) -> list[str]:
    reasons = [
        f"Memory is reserved for {large.entry.model}, which answers questions and does scheduled work."
    ]
    if large.config.expert_cache:
        reasons.append(_explain_streaming(large))
    if not large.entry.has_vision:
        reasons.append("It reads text only, so the main model answers about pictures.")
    return reasons


def _explain_streaming(model: ModelPlan) -> str:
    experts = expert_bytes(model.config)
    share = model.footprint.expert_cache / experts
    return (
        f"Its {format_size(experts)} of experts stay on disk, with {share:.0%} of them cached. "
        "Each prompt reads nearly all the rest, so keep it on an SSD."
    )
