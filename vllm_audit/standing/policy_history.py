# SPDX-License-Identifier: Apache-2.0
"""What becomes of a provider's pooled evidence when its policy changes.

Evidence holds if honest noise is within the policy that it was found under. A narrower
policy says so too, and the evidence stays. A wider one says that the old one may have
been wrong, so it goes, unless it has convicted. The alarms keep their count of answers,
and so what they have spent: the bound is one for all time, whatever the policies.
"""

from typing import Any

from pydantic import BaseModel

from vllm_verify.evidence.alarm import Alarm
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.policies.built_in import BUILT_IN
from vllm_verify.policies.chosen import read_choice
from vllm_verify.policies.policy import Policy
from vllm_verify.result import ValidationResponse


class PolicyHistory(BaseModel):
    policy: Any = None
    """The operator's choice. What a result names is not, because an executor that says
    it is quantised is measured under a wider one."""
    granted: float | None = None
    """The least noise, in nats, that any pooled answer was granted. 0 if unknown."""

    @property
    def name(self) -> str | None:
        return self.policy["name"] if isinstance(self.policy, dict) else self.policy

    def follow(self, choice: Any, result: ValidationResponse, ledger: Ledger) -> None:
        """Call it before `result`, which was judged under `choice`, is pooled."""
        policy = _read(choice)
        nats = _nats(policy)
        # A policy that was stored in format 1 is the same as its migration.
        is_other = choice != self.policy and policy != _read(self.policy)
        is_narrower = 0 < nats <= (self.granted or 0)
        if is_other and not is_narrower and not ledger.evidence_convicts:
            old = ledger.distance
            ledger.distance = Alarm(answers=old.answers, stake=old.stake)
            for likeness in ledger.lineup.values():
                likeness.acquit()  # Its suspect may now be within honest noise.
            ledger.plain = Alarm(answers=ledger.plain.answers)
            ledger.unverifiable = Alarm(answers=ledger.unverifiable.answers)
            self.granted = None
        self.policy = choice
        if result.distance:
            nats = nats if choice else _nats(BUILT_IN.get(result.distance.policy))
            self.granted = nats if self.granted is None else min(self.granted, nats)


def _read(choice: Any) -> Policy | None:
    return read_choice(choice) if choice else None


def _nats(policy: Policy | None) -> float:
    return policy.noise.rms if policy else 0
