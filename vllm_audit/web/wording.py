# SPDX-License-Identifier: Apache-2.0
"""A provider's state, and a stored answer, in plain words."""

import json
from collections.abc import Iterator
from typing import Any

from vllm_audit.standing import Standing

SKIPPED = {
    "client_left": "the app left before the end",
    "database_down": "the database was down",
    "no_fixed_input": "a stored conversation or a built-in tool",
    "not_one_sampled_answer": "beam search, or several prompts",
    "not_stored": "it could not be stored",
    "provider_error": "the provider gave an error, and no answer",
    "queue_full": "the queue was full",
    "too_large": "the answer was too large",
    "unknown_model": "no validator serves the model",
    "unreadable_request": "the request was not a JSON object",
    "validator_failed": "the validator kept failing",
    "validator_refused": "the validator refused the request",
}


def describe(standing: Standing) -> str:
    ledger = standing.ledger
    if ledger.evidence_convicts:
        return (
            "It did not run the model as asked. An honest provider would ever be "
            "accused like this with a chance of at most "
            f"1 in {1 / ledger.false_fraud_bound:,.0f}."
        )
    if not standing.checked:
        return "Nothing has been checked yet."
    if standing.state == "ok" and standing.verdicts["fraud"]:
        return "Some answers failed their check, but the evidence in all is no proof."
    return {
        "fraud": "It delivered or billed something that its own tokens contradict.",
        "unverifiable": "Too many answers cannot be checked. That proves no fraud.",
        "suspect": "There is evidence, but no proof yet. It is checked more often.",
        "ok": "Nothing that was checked shows cheating.",
    }[standing.state]


def turns_of(request: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Who said what. A request may have any shape."""
    for name in "instructions", "prompt", "input", "messages":
        value = request.get(name)
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            for item in value:
                yield (
                    _text(item.get("role") or item.get("type")),
                    _text(item.get("content") or item),
                )
        elif value is not None:
            yield name, _text(value)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
