# SPDX-License-Identifier: Apache-2.0
"""Gonka's similarity of a saved answer, from a replay such as a node asks for."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vllm_verify.choices import is_plain
from vllm_verify.commands.retrying import NoVerdict, Retrying
from vllm_verify.saved.records import Record
from vllm_verify.scores.similarity import similarity_of
from vllm_verify.verdicts import BadRequest, Verdict
from vllm_verify.wire.replay import Replay, read_replay
from vllm_verify.wire.request import Case


class Similarity(NamedTuple):
    value: float | None
    threshold: float
    problem: str | None = None
    """Why there is no value."""

    def disagrees_with(self, verdict: Verdict) -> bool:
        if self.value is None or verdict is Verdict.INCONCLUSIVE:
            return False
        return (self.value > self.threshold) != (verdict is Verdict.HONEST)


def measure_similarity(
    record: Record, client: Retrying | None, threshold: float
) -> Similarity:
    """From the record's own `reference`, or else from a replay by the server."""
    case = record.case
    if not is_plain(case):
        return Similarity(None, threshold, "It is for chat answers with one choice.")
    try:
        if case.reference is None and client:
            tokens = _lists(case, case.response, "answer").tokens.tolist()
            case = replace(case, reference=client.chat(_replay(record, tokens)))
        return Similarity(recorded_similarity(case), threshold)
    except NoVerdict as error:
        return Similarity(None, threshold, str(error))


def recorded_similarity(case: Case) -> float:
    theirs = _lists(case, case.response, "answer")
    ours = _lists(case, case.reference, "replay")
    if not np.array_equal(theirs.tokens, ours.tokens):
        raise NoVerdict("The replay has other tokens.")
    return similarity_of((theirs.ids, theirs.logprobs), (ours.ids, ours.logprobs))


def _replay(record: Record, tokens: list[Any]) -> dict[str, Any]:
    """With no `top_tokens`, so that any of our servers gives its own top logprobs."""
    request = record.body["request"]
    return request | {
        "model": record.case.model or request.get("model"),
        "enforced_tokens": {"tokens": [{"token": token} for token in tokens]},
        "return_tokens_as_token_ids": True,
        "logprobs": True,
        "top_logprobs": 5,
        "stream": False,
        "stream_options": None,
    }


def _lists(case: Case, response: Any, name: str) -> Replay:
    with suppress(BadRequest):
        if ((lists := read_replay(case, response)).ids[:, 0] >= 0).all():
            return lists
    raise NoVerdict(f"The {name}'s `logprobs` do not list ids at every position.")
