# SPDX-License-Identifier: Apache-2.0
"""How each validator has fared, and which answers wait for one."""

from typing import NamedTuple

from pydantic import BaseModel

from vllm_verify.client import Cause

# These say nothing of the answer: the validator would fail any other too.
OUTAGES = Cause.UNREACHABLE, Cause.BUSY, Cause.KEY_REFUSED


class Health(BaseModel):
    address: str
    profile: str = ""
    verdicts: int = 0
    last_verdict_at: float | None = None
    troubles: dict[str, int] = {}
    """Tries that gave no verdict, by cause."""
    trouble: str | None = None
    """The cause of the last try, if it gave none."""
    trouble_since: float | None = None
    last_try_at: float | None = None
    listed_at: float = 0
    """When a worker last had it among its validators."""

    @property
    def is_out(self) -> bool:
        return self.trouble in OUTAGES


class Waiting(NamedTuple):
    """A group of like answers."""

    provider: str
    model: str | None
    trouble: str | None
    """None until a validator has failed them."""
    answers: int
    size: int
    due_since: float
