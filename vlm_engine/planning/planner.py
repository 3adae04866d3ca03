"""Chooses a model, and how to run it, for a host and a memory budget. It does no I/O."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from vlm_engine.config import FAMILIES, WEIGHT_BITS, MlxLimits, ModelCandidate, Options
from vlm_engine.errors import ModelError
from vlm_engine.hub.cache import required_bytes
from vlm_engine.moe.stats import check_cache_size
from vlm_engine.planning import costs
from vlm_engine.planning.catalog import CatalogEntry
from vlm_engine.planning.costs import MemoryFootprint, RunConfig, RunPath
from vlm_engine.planning.host import HostResources
from vlm_engine.planning.spec import ModelSpec

MAX_FRAME_S = 15.0
"""A model that is slower than this falls behind a busy camera."""
IMAGE_SIDES = (1024, 768, 640, 448)
CONTEXTS = (32_768, 16_384, 8192, 4096, 2048)
MAX_CACHE_SHARE = 0.15
"""The share of the budget that the KV and prefix caches may take. The rest is better spent on weights."""
MIN_CACHED_LAYERS = 2
"""One layer's experts to compute with, and one layer's to prefetch into."""


@dataclass(frozen=True)
class Constraints:
    """The options that the owner has set, which a plan must keep."""

    bits: int | None = None
    draft: str | None = None
    draft_bytes: int = 0
    kv: str = "auto"
    expert_cache: int | None = None


@dataclass(frozen=True)
class ModelPlan:
    """How to run one model, and what that costs."""

    entry: CatalogEntry
    config: RunConfig
    footprint: MemoryFootprint
    frame_s: float
    options: Options
    shortfall_bytes: int
    """By how much its smallest configuration exceeds the budget or the GPU's share. 0 if it fits."""
    kv_reason: str

    @property
    def candidate(self) -> ModelCandidate:
        return ModelCandidate(self.entry.model, self.options)

    @property
    def disk_bytes(self) -> int:
        """The size of its download, and of its quantized copy if it needs one."""
        is_converted = self.config.path is RunPath.KERNELS or (
            self.config.bits and not self.entry.spec.stored_bits
        )
        return self.entry.download_bytes + (costs.weight_bytes(self.config) if is_converted else 0)


@dataclass(frozen=True)
class Ranking:
    """The catalog's vision models, sorted by whether they suit a host."""

    usable: list[ModelPlan]
    """The models that may be used without asking the owner, the best first."""
    rejected: dict[str, str]
    """The reason for each other model."""
    offered: list[ModelPlan]
    """The rejected models that would work if the owner chose them."""
    no_disk_space: set[str]
    """The rejected models that do not fit on the disk."""


@dataclass(frozen=True)
class DownloadState:
    """What is on the disk already, and how much may be downloaded without asking."""

    max_bytes: int
    is_complete: Callable[[str], bool]
    bytes_on_disk: Callable[[str], int]


def plan_model(
    entry: CatalogEntry, host: HostResources, budget_bytes: int, constraints: Constraints
) -> ModelPlan:
    """Finds the best way to run a model. It uses the GPU's reserve only as far as it must."""
    plan = _plan_resident_or_streamed(entry, host, budget_bytes, constraints)
    if plan.shortfall_bytes and host.gpu_reserve_bytes:
        reserve = max(0, host.gpu_reserve_bytes - plan.shortfall_bytes)
        return _plan_resident_or_streamed(
            entry, replace(host, gpu_reserve_bytes=reserve), budget_bytes, constraints
        )
    return plan


def _plan_resident_or_streamed(
    entry: CatalogEntry, host: HostResources, budget_bytes: int, constraints: Constraints
) -> ModelPlan:
    """Plans a model in memory, or with its experts streamed if it does not fit or the owner asks for that."""
    if constraints.expert_cache and not can_stream(entry.spec):
        why = "its experts cannot be streamed" if entry.spec.experts else "it has no experts"
        raise ModelError(f"An expert cache is of no use to {entry.model}: {why}")
    if not constraints.expert_cache:
        resident = _plan_resident(entry, host, budget_bytes, constraints)
        if not resident.shortfall_bytes or not can_stream(entry.spec):
            return resident
    # No drafting: verifying a draft would read the experts of all its tokens, accepted or not.
    constraints = replace(constraints, draft=None, draft_bytes=0)
    configs = list(_configs(entry.spec, host, constraints))
    if not constraints.expert_cache:  # The disk limits the speed, so the narrowest weights are best.
        configs = [config for config in configs if config.bits == configs[-1].bits]
    plans = [_evaluate_streamed(entry, config, host, budget_bytes, constraints) for config in configs]
    return _best(plans, budget_bytes)


def can_stream(spec: ModelSpec) -> bool:
    return spec.experts is not None and spec.architecture in FAMILIES


def _plan_resident(
    entry: CatalogEntry, host: HostResources, budget_bytes: int, constraints: Constraints
) -> ModelPlan:
    configs = _configs(entry.spec, host, constraints)
    return _best([_evaluate(entry, each, host, budget_bytes, constraints) for each in configs], budget_bytes)


def _best(plans: list[ModelPlan], budget_bytes: int) -> ModelPlan:
    """Returns the first plan that fits and is fast enough, else the fastest that fits, else the last."""
    min_context = plans[-1].config.context_tokens
    fitting = [
        plan
        for plan in plans
        if not plan.shortfall_bytes
        and (
            plan.config.context_tokens == min_context
            or plan.footprint.kv + plan.footprint.prefix_cache <= MAX_CACHE_SHARE * budget_bytes
        )
    ]
    if not fitting:
        return plans[-1]
    # Narrower weights cost quality and hardly save time, so speed never decides their width.
    fitting = [plan for plan in fitting if plan.config.bits == fitting[0].config.bits]
    if fitting[0].config.expert_cache and fitting[0].config.path is RunPath.GPU:
        return fitting[0]  # A smaller image would read the same experts.
    return min(fitting, key=lambda plan: max(plan.frame_s, MAX_FRAME_S))


def rank_models(
    entries: Sequence[CatalogEntry],
    host: HostResources,
    budget_bytes: int,
    constraints: Constraints,
    downloads: DownloadState,
) -> Ranking:
    """Decides which models may be used without asking the owner. `entries` has the most capable first.

    A model that is already downloaded has looser limits, so that one in use stays in use: it may have any
    size, and may use the GPU's whole working set. Any other must fit without streaming.
    """
    fast, slow, offered, rejected, no_disk_space = [], [], [], {}, set()
    for entry in (entry for entry in entries if entry.has_vision):
        model, is_downloaded = entry.model, downloads.is_complete(entry.model)
        plan = _plan_resident(
            entry, replace(host, gpu_reserve_bytes=0) if is_downloaded else host, budget_bytes, constraints
        )
        disk_bytes = 0 if is_downloaded else _disk_needed(plan, downloads.bytes_on_disk(model), host)
        if plan.shortfall_bytes:
            rejected[model] = f"it needs {gigabytes(plan.shortfall_bytes)} more memory"
        elif disk_bytes > host.free_disk_bytes:
            rejected[model] = f"it needs {gigabytes(disk_bytes)} of disk space free"
            no_disk_space.add(model)
        elif plan.frame_s > MAX_FRAME_S:
            rejected[model] = f"a frame would take about {plan.frame_s:,.0f} s"
            if is_downloaded or entry.download_bytes <= downloads.max_bytes:
                slow.append(plan)
        elif is_downloaded:
            fast.append(plan_model(entry, host, budget_bytes, constraints))
        elif entry.download_bytes > downloads.max_bytes:
            rejected[model] = "it fits, but is downloaded only if you choose it"
            offered.append(plan)
        elif host.gpu_bytes and plan.config.image_side == min(IMAGE_SIDES):
            rejected[model] = "it only just fits, with the smallest pictures"
            offered.append(plan)
        else:
            fast.append(plan)
    usable = fast or sorted(slow, key=lambda plan: plan.frame_s)[:1]  # A slow model is better than none.
    for plan in usable:
        rejected.pop(plan.entry.model, None)
    return Ranking(usable, rejected, offered, no_disk_space)


def gigabytes(num_bytes: int) -> str:
    """Formats a size, rounded up so that a need is never understated."""
    return f"{math.ceil(num_bytes / 10**8) / 10:.1f} GB"


def _disk_needed(plan: ModelPlan, stored_bytes: int, host: HostResources) -> int:
    """Returns the free space needed for the rest of a model's download and for its quantized copy."""
    missing = max(0, plan.entry.download_bytes - stored_bytes)
    return required_bytes(missing, host.disk_reserve_bytes) + plan.disk_bytes - plan.entry.download_bytes


def _configs(spec: ModelSpec, host: HostResources, constraints: Constraints) -> Iterator[RunConfig]:
    """Yields the ways to run a model, from the best to the smallest."""
    path = costs.choose_path(spec, host, has_draft=constraints.draft is not None)
    widths: Sequence[int | None] = [constraints.bits] if constraints.bits else WEIGHT_BITS
    if spec.stored_bits or path is RunPath.SLOW:
        widths = [spec.stored_bits]
    fixed_side = spec.vision and spec.vision.fixed_side
    for bits in widths:
        for side in [fixed_side] if fixed_side else IMAGE_SIDES:
            for context in CONTEXTS:
                yield RunConfig(spec, path, bits, side, min(context, spec.max_context))


def _evaluate_streamed(
    entry: CatalogEntry, config: RunConfig, host: HostResources, budget_bytes: int, constraints: Constraints
) -> ModelPlan:
    """Plans a streamed model. Unless the owner has set its size, the expert cache gets all spare memory."""
    assert config.spec.experts
    all_experts, num_layers = costs.expert_bytes(config), config.spec.experts.layers

    def with_cache(num_bytes: int) -> ModelPlan:
        streamed = replace(config, expert_cache=min(num_bytes, all_experts))
        return _evaluate(entry, streamed, host, budget_bytes, constraints)

    if constraints.expert_cache:
        check_cache_size(constraints.expert_cache, all_experts // num_layers)
        plan = with_cache(constraints.expert_cache)
        return replace(plan, options=replace(plan.options, expert_cache_bytes=constraints.expert_cache))
    min_size = MIN_CACHED_LAYERS * all_experts // num_layers
    return with_cache(min_size + max(0, _spare_bytes(with_cache(min_size).footprint, host, budget_bytes)))


def _spare_bytes(footprint: MemoryFootprint, host: HostResources, budget_bytes: int) -> int:
    spare = budget_bytes - footprint.total
    return min(spare, host.gpu_bytes - host.gpu_reserve_bytes - footprint.in_mlx) if host.gpu_bytes else spare


def _evaluate(
    entry: CatalogEntry, config: RunConfig, host: HostResources, budget_bytes: int, constraints: Constraints
) -> ModelPlan:
    bits, kv_reason = costs.choose_kv_bits(config, constraints.kv, has_draft=constraints.draft is not None)
    config = replace(config, kv=bits)
    footprint = costs.estimate_footprint(config, constraints.draft_bytes)
    shortfall, limits = -_spare_bytes(footprint, host, budget_bytes), None
    if host.gpu_bytes:
        # Wired memory is never paged out. Above the memory limit, MLX first frees its cached buffers.
        limit = footprint.in_mlx + max(0, -shortfall)
        limits = MlxLimits(memory=limit, wired=footprint.in_mlx, cache=costs.MLX_BUFFER_BYTES)
    vision = config.spec.vision
    options = Options(
        weight_bits=None if config.spec.stored_bits else config.bits,
        # A fixed-size processor resizes images itself, so only huge ones need shrinking first.
        picture_side=config.image_side * (3 if vision.fixed_side else 1) if vision else None,
        context_tokens=config.context_tokens,
        prefix_cache_bytes=footprint.prefix_cache,
        draft_model=constraints.draft,
        mlx_limits=limits,
        kv=constraints.kv if bits else "off",
        context_bytes=footprint.kv if bits else None,
        expert_cache_bytes=config.expert_cache,
    )
    frame_s = costs.estimate_frame_s(config, host) + costs.estimate_disk_read_s(config, host)
    return ModelPlan(entry, config, footprint, frame_s, options, max(0, shortfall), kv_reason)
