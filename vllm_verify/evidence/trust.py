# SPDX-License-Identifier: Apache-2.0
"""An executor that is known to be honest, as the measure of the others."""

from collections.abc import Iterable, Sequence

from vllm_verify.evidence.error_meter import Estimate
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.result import ValidationResponse

_FAILED = (
    "A trusted provider is nearer to it too, so the reference may be the noisier one."
)


def honest_nats(errors: Iterable[Estimate | None]) -> float | None:
    """From the trusted executors' errors on one model."""
    return max((error.estimate for error in errors if error), default=None)


def apply_trust(
    result: ValidationResponse, trusted: Sequence[Ledger], is_trusted: bool
) -> None:
    """It outranks the reference's own answers, which share the reference's errors."""
    for each in result, *(result.choices or ()):
        for entry in each.lineup:
            found = (ledger.lineup.get(entry.name) for ledger in trusted)
            controls = {likeness.as_control for likeness in found if likeness}
            if entry.control == "failed":
                continue
            if is_trusted:
                entry.control = "none"
            elif "failed" in controls:
                entry.withdraw(_FAILED)
            elif controls:
                entry.control = "sound" if "sound" in controls else "none"
