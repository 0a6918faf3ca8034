# SPDX-License-Identifier: Apache-2.0
"""Gonka's similarity of a saved answer, from a replay such as a node asks for."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from vllm_verify.choices import is_plain
from vllm_verify.cli.retrying import NoVerdict, Retrying
from vllm_verify.saved.records import Record
from vllm_verify.scores.similarity import similarity_of
from vllm_verify.verdicts import BadRequest, Verdict
from vllm_verify.wire.recorded_logprobs import RecordedLogprobs, read_recorded_logprobs
from vllm_verify.wire.request import Job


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
    job = record.job
    if not is_plain(job):
        return Similarity(None, threshold, "It is for chat answers with one choice.")
    try:
        if job.reference is None and client:
            tokens = _lists(job, job.response, "answer").tokens.tolist()
            job = replace(job, reference=client.chat(_replay(record, tokens)))
        return Similarity(recorded_similarity(job), threshold)
    except NoVerdict as error:
        return Similarity(None, threshold, str(error))


def recorded_similarity(job: Job) -> float:
    theirs = _lists(job, job.response, "answer")
    ours = _lists(job, job.reference, "replay").along(theirs.tokens.tolist())
    if ours is None:
        raise NoVerdict("The replay has other tokens.")
    return similarity_of(theirs.table, ours)


def _replay(record: Record, tokens: list[Any]) -> dict[str, Any]:
    """With no `top_tokens`, so that any of our servers gives its own top logprobs."""
    request = record.body["request"]
    return request | {
        "model": record.job.model or request.get("model"),
        "enforced_tokens": {"tokens": [{"token": token} for token in tokens]},
        "return_tokens_as_token_ids": True,
        "logprobs": True,
        "top_logprobs": 5,
        "stream": False,
        "stream_options": None,
    }


def _lists(job: Job, response: Any, name: str) -> RecordedLogprobs:
    with suppress(BadRequest):
        lists = read_recorded_logprobs(job, response)
        if (lists.table.ids[:, 0] >= 0).all():
            return lists
    raise NoVerdict(f"The {name}'s `logprobs` do not list ids at every position.")
