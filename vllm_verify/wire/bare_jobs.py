# SPDX-License-Identifier: Apache-2.0
"""Reads a saved record for a judge that does not run the fork."""

from dataclasses import replace
from typing import Any

from vllm_verify.verdicts import BadRequest, Draw
from vllm_verify.wire.recorded_logprobs import read_recorded_logprobs, token_ids_of
from vllm_verify.wire.request import Job, read_job

_FORM = '`enforced_tokens` must be such as {"tokens": [{"token": "791"}]}.'


class BareJob(Job):
    @staticmethod
    def read(body: Any) -> Job:
        """A record that names no draw gets the strongest that its request allows."""
        if is_replay_alone(body):
            return read_replay_alone(body)
        request = body["request"] if isinstance(body["request"], dict) else {}
        if any(map(body.get, ("draw", "sampler", "reference"))):
            return read_job(body)
        if request.get("seed") in (None, -1) or request.get("inference_id"):
            return read_job(body | {"draw": Draw.ANY})
        return read_job(body | {"draw": Draw.VLLM, "fallback": Draw.ANY})


def is_replay_alone(body: Any) -> bool:
    """Whether it has just a replay's request, and its reply under either name."""
    match body:
        case {"request": {"enforced_tokens": dict()}}:
            return (body.get("response") is None) != (body.get("reference") is None)
    return False


def read_replay_alone(body: dict[str, Any]) -> Job:
    """The request's tokens are all that is known of the executor's answer."""
    request = body["request"] | {"n": None}  # They are of one choice.
    try:
        tokens = token_ids_of(request.pop("enforced_tokens")["tokens"]).tolist()
    except (KeyError, OverflowError, TypeError, ValueError):
        raise BadRequest(_FORM) from None
    choice = {"message": {}, "token_ids": tokens, "finish_reason": "length"}
    answer: dict[str, Any] = {"choices": [choice]}
    reply = body["response"] if body.get("reference") is None else body["reference"]
    job = read_job(body | {"request": request, "response": answer, "reference": reply})
    replay = read_recorded_logprobs(job, reply)
    answer["usage"] = {
        "prompt_tokens": replay.prompt_length or 0,
        "completion_tokens": len(tokens),
    }
    return replace(job, reference=replay, is_replay_alone=True)
