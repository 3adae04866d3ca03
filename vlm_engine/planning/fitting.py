"""Chooses a model, and how to run it, for a host and a budget. It is policy only, and reads nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from vlm_engine.errors import ModelError
from vlm_engine.experts.use import check_cache_size
from vlm_engine.families import FAMILIES
from vlm_engine.hub.space import required_bytes
from vlm_engine.options import WEIGHT_BITS, Candidate, MlxLimits, Options
from vlm_engine.planning import compression, costs
from vlm_engine.planning.catalogue import Entry
from vlm_engine.planning.costs import Footprint, RunPath, Setup
from vlm_engine.planning.host import Host
from vlm_engine.planning.shape import Shape

MOST_FRAME_S = 15.0
"""A model that is slower than this falls behind a busy camera."""
PICTURE_SIDES = (1024, 768, 640, 448)
CONTEXTS = (32_768, 16_384, 8192, 4096, 2048)
MOST_CACHE_SHARE = 0.15
"""Of the budget. The weights make better use of the rest, and so does the owner."""
LEAST_CACHED_LAYERS = 2
"""One layer's worth of experts to compute with, and one to read ahead into."""


@dataclass(frozen=True)
class Wishes:
    """What the owner has fixed."""

    bits: int | None = None
    draft: str | None = None
    draft_bytes: int = 0
    kv: str = "auto"
    expert_cache: int | None = None


@dataclass(frozen=True)
class Fit:
    entry: Entry
    setup: Setup
    footprint: Footprint
    frame_s: float
    options: Options
    lacking_bytes: int
    """How far even this, its leanest way, is past the budget or past the GPU's share. 0 if it fits."""
    kv_reason: str

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.entry.model, self.options)

    @property
    def disk_bytes(self) -> int:
        """Its download, and its quantized copy if it needs one."""
        is_converted = self.setup.path is RunPath.KERNELS or (
            self.setup.bits and not self.entry.shape.stored_bits
        )
        return self.entry.download_bytes + (costs.weight_bytes(self.setup) if is_converted else 0)


@dataclass(frozen=True)
class Ranking:
    fits: list[Fit]
    """Those that may be used without asking the owner, the best first."""
    passed_over: dict[str, str]
    """For each other model, why."""
    offered: list[Fit]
    """Those of the others that would suit if the owner chose them."""
    lacking_disk: set[str]
    """Those of the others for which the disk has no room."""


@dataclass(frozen=True)
class DownloadState:
    """What is on the disk already, and how much may be downloaded without asking."""

    max_bytes: int
    is_complete: Callable[[str], bool]
    held_bytes: Callable[[str], int]


def fit_model(entry: Entry, host: Host, budget_bytes: int, wishes: Wishes) -> Fit:
    """Finds the best way to run a model. If it has to, it takes what it lacks from the GPU's reserve."""
    fit = _fit_or_stream(entry, host, budget_bytes, wishes)
    if fit.lacking_bytes and host.gpu_reserve_bytes:
        reserve = max(0, host.gpu_reserve_bytes - fit.lacking_bytes)
        return _fit_or_stream(entry, replace(host, gpu_reserve_bytes=reserve), budget_bytes, wishes)
    return fit


def _fit_or_stream(entry: Entry, host: Host, budget_bytes: int, wishes: Wishes) -> Fit:
    """With its experts streamed if it does not fit otherwise, or if that is wished for."""
    if wishes.expert_cache and not can_stream(entry.shape):
        why = "its experts cannot be streamed" if entry.shape.experts else "it has no experts"
        raise ModelError(f"An expert cache is of no use to {entry.model}: {why}")
    if not wishes.expert_cache:
        resident = _fit_resident(entry, host, budget_bytes, wishes)
        if not resident.lacking_bytes or not can_stream(entry.shape):
            return resident
    # Checking a draft reads the experts of all its tokens, right or wrong.
    wishes = replace(wishes, draft=None, draft_bytes=0)
    setups = list(_setups(entry.shape, host, wishes))
    if not wishes.expert_cache:  # The disk sets the pace, so the narrowest weights are the best.
        setups = [setup for setup in setups if setup.bits == setups[-1].bits]
    return _best(
        [_weigh_streamed(entry, setup, host, budget_bytes, wishes) for setup in setups], budget_bytes
    )


def can_stream(shape: Shape) -> bool:
    return shape.experts is not None and shape.architecture in FAMILIES


def _fit_resident(entry: Entry, host: Host, budget_bytes: int, wishes: Wishes) -> Fit:
    ways = [_weigh(entry, setup, host, budget_bytes, wishes) for setup in _setups(entry.shape, host, wishes)]
    return _best(ways, budget_bytes)


def _best(ways: list[Fit], budget_bytes: int) -> Fit:
    """The best that fits and is quick enough; or else the quickest that fits; or else the leanest."""
    least_context = ways[-1].setup.context_tokens
    fitting = [
        way
        for way in ways
        if not way.lacking_bytes
        and (
            way.setup.context_tokens == least_context
            or way.footprint.kv + way.footprint.prefix_cache <= MOST_CACHE_SHARE * budget_bytes
        )
    ]
    if not fitting:
        return ways[-1]
    # Narrower weights cost quality and hardly save time, so speed never decides their width.
    fitting = [way for way in fitting if way.setup.bits == fitting[0].setup.bits]
    if fitting[0].setup.expert_cache and fitting[0].setup.path is RunPath.GPU:
        return fitting[0]  # A smaller picture would read the same experts.
    return min(fitting, key=lambda way: max(way.frame_s, MOST_FRAME_S))


def rank(
    entries: Sequence[Entry], host: Host, budget_bytes: int, wishes: Wishes, downloads: DownloadState
) -> Ranking:
    """Sorts out which models may be used without asking. `entries` has the most capable first.

    One that is downloaded already is held to less, so that a model in use stays in use: it may be of any
    size, and need only fit the GPU's whole working set. Any other must fit with none of it streamed.
    """
    quick, slow, offered, passed_over, lacking_disk = [], [], [], {}, set()
    for entry in (entry for entry in entries if entry.sees):
        model, is_here = entry.model, downloads.is_complete(entry.model)
        fit = _fit_resident(
            entry, replace(host, gpu_reserve_bytes=0) if is_here else host, budget_bytes, wishes
        )
        disk_bytes = 0 if is_here else _disk_needed(fit, downloads.held_bytes(model), host)
        if fit.lacking_bytes:
            passed_over[model] = f"it needs {gigabytes(fit.lacking_bytes)} more memory"
        elif disk_bytes > host.free_disk_bytes:
            passed_over[model] = f"it needs {gigabytes(disk_bytes)} of disk space free"
            lacking_disk.add(model)
        elif fit.frame_s > MOST_FRAME_S:
            passed_over[model] = f"a frame would take about {fit.frame_s:,.0f} s"
            if is_here or entry.download_bytes <= downloads.max_bytes:
                slow.append(fit)
        elif is_here:
            quick.append(fit_model(entry, host, budget_bytes, wishes))
        elif entry.download_bytes > downloads.max_bytes:
            passed_over[model] = "it fits, but is downloaded only if you choose it"
            offered.append(fit)
        elif host.gpu_bytes and fit.setup.picture_side == min(PICTURE_SIDES):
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


def _disk_needed(fit: Fit, held_bytes: int, host: Host) -> int:
    """The free space that the rest of its download needs, with its quantized copy."""
    missing = max(0, fit.entry.download_bytes - held_bytes)
    return required_bytes(missing, host.disk_reserve_bytes) + fit.disk_bytes - fit.entry.download_bytes


def _setups(shape: Shape, host: Host, wishes: Wishes) -> Iterator[Setup]:
    """From the best to the leanest."""
    path = costs.path_of(shape, host, drafts=wishes.draft is not None)
    widths: Sequence[int | None] = [wishes.bits] if wishes.bits else WEIGHT_BITS
    if shape.stored_bits or path is RunPath.SLOW:
        widths = [shape.stored_bits]
    fixed_side = shape.tower and shape.tower.fixed_side
    for bits in widths:
        for side in [fixed_side] if fixed_side else PICTURE_SIDES:
            for context in CONTEXTS:
                yield Setup(shape, path, bits, side, min(context, shape.max_context))


def _weigh_streamed(entry: Entry, setup: Setup, host: Host, budget_bytes: int, wishes: Wishes) -> Fit:
    """Unless its size is wished for, the cache gets all that is spare."""
    assert setup.shape.experts
    everything = costs.expert_bytes(setup)
    if wishes.expert_cache:
        check_cache_size(wishes.expert_cache, everything // setup.shape.experts.layers)
        fit = _weigh(
            entry,
            replace(setup, expert_cache=min(wishes.expert_cache, everything)),
            host,
            budget_bytes,
            wishes,
        )
        return replace(fit, options=replace(fit.options, expert_cache_bytes=wishes.expert_cache))
    least = LEAST_CACHED_LAYERS * everything // setup.shape.experts.layers
    lean = _weigh(entry, replace(setup, expert_cache=least), host, budget_bytes, wishes)
    size = least + max(0, _spare_bytes(lean.footprint, host, budget_bytes))
    return _weigh(entry, replace(setup, expert_cache=min(size, everything)), host, budget_bytes, wishes)


def _spare_bytes(footprint: Footprint, host: Host, budget_bytes: int) -> int:
    spare = budget_bytes - footprint.total
    return min(spare, host.gpu_bytes - host.gpu_reserve_bytes - footprint.in_mlx) if host.gpu_bytes else spare


def _weigh(entry: Entry, setup: Setup, host: Host, budget_bytes: int, wishes: Wishes) -> Fit:
    bits, kv_reason = compression.decide(setup, wishes.kv, drafts=wishes.draft is not None)
    setup = replace(setup, kv=bits)
    footprint = costs.footprint(setup, wishes.draft_bytes)
    lacking, limits = -_spare_bytes(footprint, host, budget_bytes), None
    if host.gpu_bytes:
        # Wired, the weights are never paged out. Past the memory limit, MLX first gives up its spare buffers.
        room = footprint.in_mlx + max(0, -lacking)
        limits = MlxLimits(memory=room, wired=footprint.in_mlx, cache=costs.MLX_BUFFER_BYTES)
    tower = setup.shape.tower
    options = Options(
        weight_bits=None if setup.shape.stored_bits else setup.bits,
        # A processor that has one size does its own shrinking, and needs only to be spared huge pictures.
        picture_side=setup.picture_side * (3 if tower.fixed_side else 1) if tower else None,
        context_tokens=setup.context_tokens,
        prefix_cache_bytes=footprint.prefix_cache,
        draft_model=wishes.draft,
        mlx_limits=limits,
        kv=wishes.kv if bits else "off",
        context_bytes=footprint.kv if bits else None,
        expert_cache_bytes=setup.expert_cache,
    )
    frame_s = costs.frame_s(setup, host) + costs.reading_s(setup, host)
    return Fit(entry, setup, footprint, frame_s, options, max(0, lacking), kv_reason)
