"""Decides which cameras have every frame decoded."""

from collections.abc import Mapping
from dataclasses import dataclass

HEADROOM = 0.85
"""A camera goes back to full decoding only with room to spare, so that it does not flip to and fro."""


@dataclass(frozen=True, slots=True)
class Demand:
    cost: float
    """CPU-seconds a second that decoding all its frames takes."""
    is_busy: bool
    """It has to be decoded whatever the budget says."""
    is_allowed: bool
    is_behind: bool = False
    """It has lately been unable to keep up, so the machine has less to spare than the budget supposes."""


def allow(demands: Mapping[str, Demand], budget: float) -> set[str]:
    """The cameras that may go on decoding everything when idle: as many as fit beside the busy ones."""
    if any(demand.is_behind for demand in demands.values()):
        return set()
    left = budget - sum(demand.cost for demand in demands.values() if demand.is_busy)
    allowed = {key for key, demand in demands.items() if demand.is_busy and left > 0}
    idle = [(key, demand) for key, demand in demands.items() if not demand.is_busy]
    for key, demand in sorted(idle, key=lambda item: (_price(item[1]), item[0])):
        if _price(demand) < left:
            allowed.add(key)
            left -= demand.cost
    return allowed


def _price(demand: Demand) -> float:
    return demand.cost if demand.is_allowed else demand.cost / HEADROOM
