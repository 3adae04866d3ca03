"""Turns plans into models that can be loaded, with the options that keep them within the budget."""

import logging
from dataclasses import dataclass, replace

from gatepost.requests.models import ModelChoice
from gatepost.settings import Settings
from gatepost.sizing.budget import MB
from gatepost.sizing.plan import (
    Plan,
    Site,
    make_plan,
    make_plan_for_two,
    owners_choice,
    owners_large_model,
    read_site,
    wishes_for,
)
from vlm_engine import ModelError, Options
from vlm_engine.options import Candidate
from vlm_engine.planning.costs import RunPath
from vlm_engine.planning.fitting import Wishes
from vlm_engine.planning.lookup import full_name, look_up
from vlm_engine.planning.shape import UnknownShape

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lineup:
    usual: dict[Candidate, int]
    """The model and its stand-ins, in order, with the bytes that each would add to the process."""
    large: Candidate | None = None
    large_bytes: int = 0
    large_sees: bool = False
    large_failure: ModelError | None = None
    """Why the owner's large model is left out."""

    @property
    def first(self) -> Candidate:
        return next(iter(self.usual))


def line_up(settings: Settings) -> Lineup:
    """What the owner asked for. A drafter or a large model that cannot be used costs only itself."""
    site, choice, large = read_site(settings), owners_choice(settings), owners_large_model(settings)
    plain = choice.model_copy(update={"draft": None})
    lineup = size_up(site, plain)
    try:
        lineup = size_up(site, plain, large) if large else lineup
    except ModelError as error:
        log.warning("Going on without the large model: %s", error)
        lineup, large = replace(lineup, large_failure=type(error)(str(error))), None
    try:
        if choice.draft:
            drafted = size_up(site, choice, large)
            usual = {drafted.first: drafted.usual[drafted.first]} | lineup.usual
            return replace(drafted, usual=usual, large_failure=lineup.large_failure)
    except ModelError as error:
        log.warning("Going on without the drafter: %s", error)
    return lineup


def plan_for(site: Site, choice: ModelChoice, large: str | None = None) -> Plan:
    entry, wishes = look_up(choice.model) if choice.model else None, wishes_for(choice)
    return make_plan_for_two(site, entry, wishes, look_up(large)) if large else make_plan(site, entry, wishes)


def size_up(site: Site, choice: ModelChoice, large: str | None = None) -> Lineup:
    try:
        plan = plan_for(site, choice, large)
    except UnknownShape as error:
        if large:  # Two models that nobody has counted could take all the memory there is.
            raise
        log.warning("%s. It will run without a memory plan.", error)
        options = Options(
            weight_bits=choice.bits,
            draft_model=choice.draft,
            kv=choice.kv or "off",
            expert_cache_bytes=choice.expert_cache_mb and choice.expert_cache_mb * MB,
        )
        return Lineup({Candidate(full_name(choice.model or ""), options): 0})
    usual = {fit.candidate: fit.footprint.added for fit in (plan.fit, *plan.fallbacks)}
    if plan.large is None:
        return Lineup(usual)
    return Lineup(usual, plan.large.candidate, plan.large_bytes, plan.large.entry.sees)


def is_slow(site: Site, model: str) -> bool:
    try:
        return site.fit(look_up(model), Wishes()).setup.path is RunPath.SLOW
    except UnknownShape:
        return not site.host.gpu_bytes
