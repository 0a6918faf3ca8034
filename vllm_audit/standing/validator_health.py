# SPDX-License-Identifier: Apache-2.0
"""How each validator has fared, and which answers wait for one."""

import time
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from vllm_audit.standing.validator_advice import explain
from vllm_verify.client import Cause
from vllm_verify.display.text import counted

# These say nothing of the answer: the validator would fail any other too.
OUTAGES = Cause.UNREACHABLE, Cause.BUSY, Cause.KEY_REFUSED
# And these say nothing of the validator's other answers.
_OF_ONE_REQUEST = Cause.REFUSED, Cause.UNKNOWN_MODEL
# A worker lists its validators each minute.
_IN_USE_SECONDS = 300


class Health(BaseModel):
    address: str
    profile: str = ""
    verdicts: int = 0
    last_verdict_at: float | None = None
    troubles: dict[str, int] = {}
    """Tries that gave no verdict, by cause."""
    trouble: str | None = None
    """The cause of the last try, if it gave none."""
    reference_trouble: str | None = None
    """If that was a failure of its reference, the cause of that."""
    trouble_since: float | None = None
    last_try_at: float | None = None
    listed_at: float = 0
    """When a worker last had it among its validators."""
    is_reference: bool = False
    """Whether it judges in this process, and `address` is a reference's."""
    outages: dict[str, str | None] = {}
    """For each of its servers, why that did not answer the last ping."""
    disagrees_with: list[str] = Field(default=[], exclude=True)
    """If it is doubted, the providers that it accuses. Only an overview knows."""

    def as_json(self) -> dict[str, Any]:
        shown, accused = self.model_dump(exclude={"listed_at"}), self.disagrees_with
        return shown | {"doubted": bool(accused), "disagrees_with": accused}

    @property
    def is_in_use(self) -> bool:
        return self.listed_at > time.time() - _IN_USE_SECONDS

    @property
    def state(self) -> str:
        if self.disagrees_with:
            return "doubted"
        if not self.is_in_use:
            return "not in use"
        if self.problems:
            return "failing"
        return "working" if self.verdicts else "not asked yet"

    @property
    def noun(self) -> str:
        return "reference" if self.is_reference else "validator"

    @property
    def problems(self) -> list[tuple[str, str]]:
        """Each is a sentence, with its next step."""
        found = [(self.noun, *each) for each in self.outages.items() if each[1]]
        if not found and self.reference_trouble:
            server = self.address if self.is_reference else f"behind {self.address}"
            found = [("reference", server, self.reference_trouble)]
        elif not found and self.trouble not in (None, *_OF_ONE_REQUEST):
            found = [(self.noun, self.address, self.trouble)]
        return [
            (f"The {noun} {server} {problem}.", step)
            for noun, server, cause in found
            for problem, step in [explain(str(cause), noun)]
        ]

    @property
    def has_stopped(self) -> bool:
        return len(self.problems) >= max(len(self.outages), 1)


class Waiting(NamedTuple):
    """A group of like answers."""

    provider: str
    model: str | None
    trouble: str | None
    """None until a validator has failed them."""
    answers: int
    size: int
    due_since: float


def why_waiting(backlog: list[Waiting], health: list[Health]) -> tuple[str, str] | None:
    """What holds these answers up, and the next step."""
    if not backlog:
        return None
    failed = max(backlog, key=lambda group: (bool(group.trouble), group.answers))
    last = max(
        health, key=lambda each: each.last_try_at or 0, default=Health(address="")
    )
    problem, step = explain(failed.trouble or "", last.noun)
    blamed = (each.address for each in health if failed.trouble in each.troubles)
    subject = f"The {last.noun} {next(blamed, '')}".strip()
    if failed.trouble == Cause.UNKNOWN_MODEL:
        unserved = f"{subject} {problem} `{failed.model}`"
        return f"{unserved}, with {counted(failed.answers, 'answer')} waiting.", step
    waiting = f", with {counted(sum(g.answers for g in backlog), 'answer')} waiting."
    if last.problems and (failed.trouble or last.has_stopped):
        sentence, step = last.problems[0]
        return sentence.removesuffix(".") + waiting, step
    return (f"{subject} {problem}{waiting}", step) if failed.trouble else None
