# SPDX-License-Identifier: Apache-2.0
"""A verdict on `enforced_tokens` that come with the executor's logprobs."""

from typing import Any

from vllm.entrypoints.openai.validation.routes.chat.adapter import RenderedChat
from vllm.entrypoints.openai.validation.routes.chat.fields import EnforcedTokens
from vllm.entrypoints.openai.validation.validator import Validator
from vllm.v1.deterministic.params import draw_rule_of
from vllm.v1.sample.deterministic_utils import (
    GONKA_CONTRACT,
    MAX_ENTRIES,
    TAIL,
    decimal_text,
    get_contract,
)
from vllm.validation.cases import read_contract_request
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import CheckFailed, Reason, Verdict
from vllm_verify.wire.request import SAMPLING_FIELDS

_REQUEST_FIELDS = {
    *SAMPLING_FIELDS,
    *("inference_id", "seed", "model", "max_tokens", "max_completion_tokens"),
    "profile",
}
_EXPLAINED_BY_CUT_LISTS = (
    Reason.REPLAY_MISMATCH,
    Reason.MALFORMED_EVIDENCE,
    Reason.UNBOUNDED_SUPPORT,
    Reason.DISTANCE_EXCEEDED,
    Reason.DISTANCE_SUSPECT,
)


async def validate_enforced(
    validator: Validator, rendered: RenderedChat, enforced: EnforcedTokens
) -> ValidationResponse:
    header = rendered.header()
    request = read_contract_request(
        rendered.request.model_dump(include=_REQUEST_FIELDS)
    )
    positions = await validator.off_loop(_positions, enforced)

    async def validate_as(version: str) -> ValidationResponse:
        artifact = {**header, "contract_version": version, "positions": positions}
        return await validator.validate_artifact(request, artifact, rendered)

    own = get_contract(header["contract_version"])
    result = await validate_as(enforced.contract_version or own.version)
    # With no version named and no tail in sight, the executor may be one of
    # Gonka's, which know only their own contract.
    if (
        result.verdict is not Verdict.HONEST
        and enforced.contract_version is None
        and own.has_tail
        and not any(TAIL in position["logprobs"] for position in positions)
    ):
        older = await validate_as(GONKA_CONTRACT.version)
        if older.verdict is Verdict.HONEST or result.verdict is Verdict.FRAUD:
            result = older
    if result.verdict is not Verdict.HONEST and _may_be_cut(rendered, positions):
        _withhold_blame(result)
    validator.metrics.record(result)
    return result


def _may_be_cut(rendered: RenderedChat, positions: list[dict[str, Any]]) -> bool:
    """Whether these could be stored top logprobs, and not the executor's lists."""
    top_k = draw_rule_of(rendered.params).for_scoring().top_k or MAX_ENTRIES
    lists = [position["logprobs"] for position in positions]
    has_tail = any(TAIL in listed for listed in lists)
    return not has_tail and any(len(listed) < top_k for listed in lists)


def _withhold_blame(result: ValidationResponse) -> None:
    if result.reason not in _EXPLAINED_BY_CUT_LISTS:
        return
    if result.replay is not None and result.replay.verdict is Verdict.FRAUD:
        result.replay.verdict = Verdict.INCONCLUSIVE
    if result.distance is not None:
        result.distance.counts = False
    with result.concluding():
        raise CheckFailed(
            Reason.PARTIAL_EVIDENCE,
            f"{result.detail} But `logprobs` may list only the top tokens. Send the "
            "lists of the executor's artifact, or validate the whole response.",
        )


def _positions(enforced: EnforcedTokens) -> list[dict[str, Any]]:
    return [
        {
            "token": item.token,
            "logprobs": {k: decimal_text(v) for k, v in (item.logprobs or {}).items()},
        }
        for item in enforced.tokens
    ]
