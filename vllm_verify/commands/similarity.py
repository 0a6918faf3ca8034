# SPDX-License-Identifier: Apache-2.0
"""Gonka's similarity of a saved answer, from a replay such as a node asks for."""

from itertools import islice
from typing import Any, NamedTuple

from vllm_verify.choices import is_plain
from vllm_verify.commands.retrying import NoVerdict, Retrying
from vllm_verify.saved.records import Record
from vllm_verify.scores.similarity import TopLogprobs, gonka_similarity
from vllm_verify.verdicts import Finding, Verdict
from vllm_verify.wire.bare import read_bare_answer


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
    record: Record, client: Retrying, threshold: float
) -> Similarity:
    if not is_plain(record.case):
        return Similarity(None, threshold, "It is for chat answers with one choice.")
    try:
        tokens, theirs = _top_logprobs(record.body["response"])
        replayed, ours = _top_logprobs(client.chat(_replay(record, tokens)))
    except (Finding, NoVerdict) as error:
        return Similarity(None, threshold, str(error))
    if replayed != tokens:
        return Similarity(None, threshold, "The server gave other tokens.")
    return Similarity(gonka_similarity(theirs, ours), threshold)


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


def _top_logprobs(response: Any) -> tuple[list[Any], list[TopLogprobs]]:
    reported = read_bare_answer(response).logprobs
    if not reported.has_ids or not all(reported.counts):
        raise NoVerdict("The answer's `logprobs` do not list ids at every position.")
    entries: Any = zip(reported.top_tokens, reported.top_logprobs, strict=True)
    return reported.tokens, [dict(islice(entries, count)) for count in reported.counts]
