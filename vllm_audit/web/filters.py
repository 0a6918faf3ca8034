# SPDX-License-Identifier: Apache-2.0
"""Reads the query of the list of answers."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Literal
from urllib.parse import urlencode

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, ValidationError

from vllm_audit.store.listing import AnswerFilters, Cursor
from vllm_verify.verdicts import BadRequest


def _in_utc(time: datetime) -> datetime:
    if not 1970 <= time.year < 9999:
        raise ValueError("the year must be from 1970 to 9998")
    return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)


_Time = Annotated[datetime, AfterValidator(_in_utc)]
_Text = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")]
_Verdict = Literal["fraud", "inconclusive", "refused", "honest", "waiting"]
_MOST_WORDS = 32


class Query(BaseModel):
    q: _Text = ""
    provider: _Text | None = None
    verdict: _Verdict | None = None
    model: _Text | None = None
    since: _Time | None = None
    until: _Time | None = None
    before: int | None = Field(default=None, ge=0, lt=10**18)
    after: int | None = Field(default=None, ge=0, lt=10**18)
    """Only answers with a lower number, or a higher one."""
    older: FiniteFloat | None = None
    than: _Text = ""
    """The time and the id at which the page before ended."""

    @classmethod
    def read(cls, given: Mapping[str, str]) -> "Query":
        try:
            query = cls.model_validate({n: v for n, v in given.items() if v.strip()})
        except ValidationError as error:
            first = error.errors()[0]
            raise BadRequest(f"`{first['loc'][0]}` is wrong: {first['msg']}.") from None
        if len(query.q.split()) > _MOST_WORDS:
            raise BadRequest(f"Search for at most {_MOST_WORDS} words.")
        return query

    def filters(self) -> AnswerFilters:
        until = _seconds(self.until)
        ends = (until, ""), (self.older, self.than)
        below = min(
            (Cursor(at, id_) for at, id_ in ends if at is not None), default=None
        )
        own = self.provider, self.verdict, self.model, _seconds(self.since)
        return AnswerFilters(*own, below, self.before, self.after, self.q.strip())

    def link_from(self, place: Cursor | None) -> str:
        fields = self.model_dump(
            mode="json", exclude={"older", "than"}, exclude_defaults=True
        )
        if place:
            fields |= {"older": place.created_at, "than": place.id}
        return f"/answers?{urlencode(fields)}"


def _seconds(time: datetime | None) -> float | None:
    return time.timestamp() if time else None
