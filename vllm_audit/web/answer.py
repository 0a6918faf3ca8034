# SPDX-License-Identifier: Apache-2.0
"""What the page of one answer shows. Of several choices, that is one."""

from typing import Any

from vllm_audit.answers.differences import bill_of, other_tokens
from vllm_audit.answers.transcript import Transcript, as_text
from vllm_audit.store.standings import StoredAnswer
from vllm_audit.web import wording
from vllm_audit.web.mismatch import mismatch_of
from vllm_audit.web.unchecked_parts import UncheckedParts
from vllm_verify.choices import worst_of
from vllm_verify.display.shading import by_scores
from vllm_verify.result import ValidationResponse


def values_of(stored: StoredAnswer, asked_choice: str) -> dict[str, Any]:
    row, sample, whole = stored
    transcript = Transcript.of(sample) if sample else None
    results = whole.choices if whole and whole.choices else []
    replies = transcript.replies if transcript else []
    indexes = range(len(results or replies))
    at_fault = worst_of(results) if results else 0
    choice = next((i for i in indexes if str(i) == asked_choice), at_fault)
    result = results[choice] if results else whole
    scores = result and result.distance and result.distance.positions
    mismatch = bill = None
    if whole and result and sample and transcript:
        bill = bill_of(whole, transcript)
        mismatch = mismatch_of(result, bill, sample.request, transcript, choice)
    reason = result.reason if result and results else row.reason
    return {
        "row": row,
        "sample": sample,
        "transcript": transcript,
        "reply": replies[choice] if choice < len(replies) else None,
        "raw": sample and as_text(sample.response),
        "choices": {i: results[i].verdict if results else "" for i in indexes},
        "choice": choice,
        "result": result,
        "verdict": result.verdict if result and results else row.verdict or "waiting",
        "reason": reason,
        "headline": reason and _what_was_seen(reason, result),
        "bill": bill,
        "others": other_tokens(scores) if scores else [],
        "mismatch": mismatch,
        "unchecked": UncheckedParts.of(result)
        if result and result.verdict == "honest"
        else None,
        "shaded": list(by_scores(dict(scores))) if scores else [],
    }


def _what_was_seen(reason: str, result: ValidationResponse | None) -> str:
    """Where a bad fit is excused, the reason names the excuse, which may not be so."""
    if result is None or result.findings or result.greedy or not result.distance:
        return wording.of_reason(reason)
    report = result.distance
    fits_badly = report.verdict != "honest" or report.log10_evidence > 0
    if fits_badly and report.fit and not report.counts:
        return "It fits the real model badly, which may have an innocent cause"
    return wording.of_reason(reason)
