"""Chooses a model, and how to run it, for a host and a memory budget. It does no I/O."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from vlm_engine.config import FAMILIES, WEIGHT_BITS, MlxLimits, ModelCandidate, Options
from vlm_engine.errors import ModelError
from vlm_engine.hub.cache import required_bytes
from vlm_engine.moe.stats import check_cache_size
from vlm_engine.planning import costs
from vlm_engine.planning import costs as compression
from vlm_engine.planning.catalog import CatalogEntry
from vlm_engine.planning.costs import MemoryFootprint, RunConfig, RunPath
from vlm_engine.planning.host import HostResources
from vlm_engine.planning.spec import ModelSpec

MAX_FRAME_S = 15.0
"""A model that is slower than this falls behind a busy camera."""
IMAGE_SIDES = (1024, 768, 640, 448)
CONTEXTS = (32_768, 16_384, 8192, 4096, 2048)
MAX_CACHE_SHARE = 0.15
"""Of the budget. The weights make better use of the rest, and so does the owner."""
MIN_CACHED_LAYERS = 2
"""One layer's worth of experts to compute with, and one to read ahead into."""


@dataclass(frozen=True)
class Constraints:
    """What the owner has fixed."""

    bits: int | None = None
    draft: str | None = None
    draft_bytes: int = 0
    kv: str = "auto"
    expert_cache: int | None = None


@dataclass(frozen=True)
class ModelPlan:
    entry: CatalogEntry
    config: RunConfig
    footprint: MemoryFootprint
    frame_s: float
    options: Options
    shortfall_bytes: int
    """How far even this, its leanest way, is past the budget or past the GPU's share. 0 if it fits."""
    kv_reason: str

    @property
    def candidate(self) -> ModelCandidate:
        return ModelCandidate(self.entry.model, self.options)

    @property
    def disk_bytes(self) -> int:
        """Its download, and its quantized copy if it needs one."""
        is_converted = self.config.path is RunPath.KERNELS or (
            self.config.bits and not self.entry.spec.stored_bits
        )
        return self.entry.download_bytes + (costs.weight_bytes(self.config) if is_converted else 0)


@dataclass(frozen=True)
class Ranking:
    usable: list[ModelPlan]
    """Those that may be used without asking the owner, the best first."""
    rejected: dict[str, str]
    """For each other model, why."""
    offered: list[ModelPlan]
    """Those of the others that would suit if the owner chose them."""
    no_disk_space: set[str]
    """Those of the others for which the disk has no room."""


@dataclass(frozen=True)
class DownloadState:
    """What is on the disk already, and how much may be downloaded without asking."""

    max_bytes: int
    is_complete: Callable[[str], bool]
    bytes_on_disk: Callable[[str], int]


def plan_model(entry: CatalogEntry, host: HostResources, budget_bytes: int, wishes: Constraints) -> ModelPlan:
    """Finds the best way to run a model. If it has to, it takes what it lacks from the GPU's reserve."""
    fit = _plan_resident_or_streamed(entry, host, budget_bytes, wishes)
    if fit.shortfall_bytes and host.gpu_reserve_bytes:
        reserve = max(0, host.gpu_reserve_bytes - fit.shortfall_bytes)
        return _plan_resident_or_streamed(
            entry, replace(host, gpu_reserve_bytes=reserve), budget_bytes, wishes
        )
    return fit


def _plan_resident_or_streamed(
    entry: CatalogEntry, host: HostResources, budget_bytes: int, wishes: Constraints
) -> ModelPlan:
    """With its experts streamed if it does not fit otherwise, or if that is wished for."""
    if wishes.expert_cache and not can_stream(entry.spec):
        why = "its experts cannot be streamed" if entry.spec.experts else "it has no experts"
        raise ModelError(f"An expert cache is of no use to {entry.model}: {why}")
    if not wishes.expert_cache:
        resident = _plan_resident(entry, host, budget_bytes, wishes)
        if not resident.shortfall_bytes or not can_stream(entry.spec):
            return resident
    # Checking a draft reads the experts of all its tokens, right or wrong.
    wishes = replace(wishes, draft=None, draft_bytes=0)
    setups = list(_configs(entry.spec, host, wishes))
    if not wishes.expert_cache:  # The disk sets the pace, so the narrowest weights are the best.
        setups = [setup for setup in setups if setup.bits == setups[-1].bits]
    return _best(
        [_evaluate_streamed(entry, setup, host, budget_bytes, wishes) for setup in setups], budget_bytes
    )


def can_stream(shape: ModelSpec) -> bool:
    return shape.experts is not None and shape.architecture in FAMILIES


def _plan_resident(
    entry: CatalogEntry, host: HostResources, budget_bytes: int, wishes: Constraints
) -> ModelPlan:
    ways = [
        _evaluate(entry, setup, host, budget_bytes, wishes) for setup in _configs(entry.spec, host, wishes)
    ]
    return _best(ways, budget_bytes)


def _best(ways: list[ModelPlan], budget_bytes: int) -> ModelPlan:
    """The best that fits and is quick enough; or else the quickest that fits; or else the leanest."""
    least_context = ways[-1].config.context_tokens
    fitting = [
        way
        for way in ways
        if not way.shortfall_bytes
        and (
            way.config.context_tokens == least_context
            or way.footprint.kv + way.footprint.prefix_cache <= MAX_CACHE_SHARE * budget_bytes
        )
    ]
    if not fitting:
        return ways[-1]
    # Narrower weights cost quality and hardly save time, so speed never decides their width.
    fitting = [way for way in fitting if way.config.bits == fitting[0].config.bits]
    if fitting[0].config.expert_cache and fitting[0].config.path is RunPath.GPU:
        return fitting[0]  # A smaller picture would read the same experts.
    return min(fitting, key=lambda way: max(way.frame_s, MAX_FRAME_S))


def rank_models(
    entries: Sequence[CatalogEntry],
    host: HostResources,
    budget_bytes: int,
    wishes: Constraints,
    downloads: DownloadState,
) -> Ranking:
    """Sorts out which models may be used without asking. `entries` has the most capable first.

    One that is downloaded already is held to less, so that a model in use stays in use: it may be of any
    size, and need only fit the GPU's whole working set. Any other must fit with none of it streamed.
    """
    quick, slow, offered, passed_over, lacking_disk = [], [], [], {}, set()
    for entry in (entry for entry in entries if entry.has_vision):
        model, is_here = entry.model, downloads.is_complete(entry.model)
        fit = _plan_resident(
            entry, replace(host, gpu_reserve_bytes=0) if is_here else host, budget_bytes, wishes
        )
        disk_bytes = 0 if is_here else _disk_needed(fit, downloads.bytes_on_disk(model), host)
        if fit.shortfall_bytes:
            passed_over[model] = f"it needs {gigabytes(fit.shortfall_bytes)} more memory"
        elif disk_bytes > host.free_disk_bytes:
            passed_over[model] = f"it needs {gigabytes(disk_bytes)} of disk space free"
            lacking_disk.add(model)
        elif fit.frame_s > MAX_FRAME_S:
            passed_over[model] = f"a frame would take about {fit.frame_s:,.0f} s"
            if is_here or entry.download_bytes <= downloads.max_bytes:
                slow.append(fit)
        elif is_here:
            quick.append(plan_model(entry, host, budget_bytes, wishes))
        elif entry.download_bytes > downloads.max_bytes:
            passed_over[model] = "it fits, but is downloaded only if you choose it"
            offered.append(fit)
        elif host.gpu_bytes and fit.config.image_side == min(IMAGE_SIDES):
            passed_over[model] = "it only just fits, with the smallest pictures"
            offered.append(fit)
        else:
            quick.append(fit)
    fits = quick or sorted(slow, key=lambda fit: fit.frame_s)[:1]  # A slow model beats none.
    for fit in fits:
        passed_over.pop(fit.entry.model, None)
    return Ranking(fits, passed_over, offered, lacking_disk)


def gigabytes(num_bytes: int) -> str:
    """Rounded up, so that a need is never understated."""
    return f"{math.ceil(num_bytes / 10**8) / 10:.1f} GB"


def _disk_needed(fit: ModelPlan, held_bytes: int, host: HostResources) -> int:
    """The free space that the rest of its download needs, with its quantized copy."""
    missing = max(0, fit.entry.download_bytes - held_bytes)
    return required_bytes(missing, host.disk_reserve_bytes) + fit.disk_bytes - fit.entry.download_bytes


def _configs(shape: ModelSpec, host: HostResources, wishes: Constraints) -> Iterator[RunConfig]:
    """From the best to the leanest."""
    path = costs.choose_path(shape, host, drafts=wishes.draft is not None)
    widths: Sequence[int | None] = [wishes.bits] if wishes.bits else WEIGHT_BITS
    if shape.stored_bits or path is RunPath.SLOW:
        widths = [shape.stored_bits]
    fixed_side = shape.vision and shape.vision.fixed_side
    for bits in widths:
        for side in [fixed_side] if fixed_side else IMAGE_SIDES:
            for context in CONTEXTS:
                yield RunConfig(shape, path, bits, side, min(context, shape.max_context))


def _evaluate_streamed(
    entry: CatalogEntry, setup: RunConfig, host: HostResources, budget_bytes: int, wishes: Constraints
) -> ModelPlan:
    """Unless its size is wished for, the cache gets all that is spare."""
    assert setup.spec.experts
    everything = costs.expert_bytes(setup)
    if wishes.expert_cache:
        check_cache_size(wishes.expert_cache, everything // setup.spec.experts.layers)
        fit = _evaluate(
            entry,
            replace(setup, expert_cache=min(wishes.expert_cache, everything)),
            host,
            budget_bytes,
            wishes,
        )
        return replace(fit, options=replace(fit.options, expert_cache_bytes=wishes.expert_cache))
    least = MIN_CACHED_LAYERS * everything // setup.spec.experts.layers
    lean = _evaluate(entry, replace(setup, expert_cache=least), host, budget_bytes, wishes)
    size = least + max(0, _spare_bytes(lean.footprint, host, budget_bytes))
    return _evaluate(entry, replace(setup, expert_cache=min(size, everything)), host, budget_bytes, wishes)


def _spare_bytes(footprint: MemoryFootprint, host: HostResources, budget_bytes: int) -> int:
    spare = budget_bytes - footprint.total
    return min(spare, host.gpu_bytes - host.gpu_reserve_bytes - footprint.in_mlx) if host.gpu_bytes else spare


def _evaluate(
    entry: CatalogEntry, setup: RunConfig, host: HostResources, budget_bytes: int, wishes: Constraints
) -> ModelPlan:
    bits, kv_reason = compression.choose_kv_bits(setup, wishes.kv, drafts=wishes.draft is not None)
    setup = replace(setup, kv=bits)
    footprint = costs.estimate_footprint(setup, wishes.draft_bytes)
    lacking, limits = -_spare_bytes(footprint, host, budget_bytes), None
    if host.gpu_bytes:
        # Wired, the weights are never paged out. Past the memory limit, MLX first gives up its spare buffers.
        room = footprint.in_mlx + max(0, -lacking)
        limits = MlxLimits(memory=room, wired=footprint.in_mlx, cache=costs.MLX_BUFFER_BYTES)
    tower = setup.spec.vision
    options = Options(
        weight_bits=None if setup.spec.stored_bits else setup.bits,
        # A processor that has one size does its own shrinking, and needs only to be spared huge pictures.
        picture_side=setup.image_side * (3 if tower.fixed_side else 1) if tower else None,
        context_tokens=setup.context_tokens,
        prefix_cache_bytes=footprint.prefix_cache,
        draft_model=wishes.draft,
        mlx_limits=limits,
        kv=wishes.kv if bits else "off",
        context_bytes=footprint.kv if bits else None,
        expert_cache_bytes=setup.expert_cache,
    )
    frame_s = costs.estimate_frame_s(setup, host) + costs.estimate_disk_read_s(setup, host)
    return ModelPlan(entry, setup, footprint, frame_s, options, max(0, lacking), kv_reason)
