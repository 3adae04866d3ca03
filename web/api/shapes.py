"""The parts that many requests and answers share."""

from datetime import datetime
from typing import Annotated

from fastapi import Depends, Path, Query
from pydantic import BaseModel, ConfigDict, Field

from agent.browsing.wanted import Wanted
from camera.labels import Label

LARGEST_ID = 2**63 - 1
MOST_ITEMS = 500

Id = Annotated[int, Path(ge=0, le=LARGEST_ID)]
AnyId = Annotated[int, Field(ge=0, le=LARGEST_ID)]
Ids = Annotated[list[AnyId], Field(min_length=1, max_length=MOST_ITEMS)]
Limit = Annotated[int, Query(ge=1, le=MOST_ITEMS)]
Cursor = Annotated[str | None, Query(description="The `next_cursor` of the page before.")]


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Done(BaseModel):
    ok: bool = True


async def _wanted(
    camera: str | None = None,
    label: Label | None = None,
    start: datetime | None = None,
    end: datetime | None = None,
    protected: bool | None = None,
) -> Wanted:
    return Wanted(camera, label, start, end, protected)


Filter = Annotated[Wanted, Depends(_wanted)]
