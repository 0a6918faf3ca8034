# SPDX-License-Identifier: Apache-2.0
"""Every check that needs no model and no tokenizer. The Go validator mirrors it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from vllm.entrypoints.openai.validation_sampling import (
    ReplayResult,
    has_bounded_support,
    verify_sequence,
)
from vllm.v1.sample.deterministic_utils import TAIL, DrawRule, is_decimal, is_token_id
from vllm.validation.cases import read_contract_job, read_whole_answer
from vllm.validation.draws import PositionStatus, draw_natively, lay_out_draws
from vllm.validation.rewrites import as_executed, contradicted, declared_sampling
from vllm.validation.usage import as_proof, miscounts, note_bill
from vllm.validation.wire.answer import ContractAnswer
from vllm.validation.wire.answer_digest import answer_digest
from vllm.validation.wire.artifact import Artifact
from vllm_verify.choices import (
    accept_digest,
    concluding,
    read_bare_claim,
    require_model,
    validate_choices_sync,
)
from vllm_verify.differences import Difference, raise_gravest
from vllm_verify.result import ReplayReport, ValidationResponse
from vllm_verify.verdicts import CheckFailed, Draw, Effect, Reason, Verdict
from vllm_verify.wire.choices import Usage
from vllm_verify.wire.request import REPLAY, Job, SentRequest


@dataclass(frozen=True)
class Claim:
    """An artifact that is consistent with the request that the executor ran."""

    request: SentRequest
    artifact: Artifact
    rule: DrawRule
    differences: tuple[Difference, ...]
    answer: ContractAnswer | None = None


def validate_offline(body: Any) -> ValidationResponse:
    """The Stage 1 verdict on a decoded body of the endpoint, or BadRequest."""
    job = replace(read_contract_job(body), stages=frozenset((REPLAY,)))
    return validate_choices_sync(job, _validate_choice)


def _validate_choice(job: Job) -> ValidationResponse:
    with concluding(job) as result:
        if job.draw is not Draw.CONTRACT:
            read_bare_claim(job, result)
            require_model()
        claim = read_claim(job, result)
        raise_gravest((), claim.differences)
        require_draw(claim.rule)
    return result


def read_claim(job: Job, result: ValidationResponse) -> Claim:
    """Fill in `digest` and `replay`, and raise the first CheckFailed."""
    answer = read_whole_answer(job)
    accept_digest(job, answer_digest(answer), result)
    replay, usage = REPLAY in job.stages, answer.usage if job.is_unedited else None
    claim = check_artifact(
        job.request, answer.artifact, result, replay, usage, job.model
    )
    extras = answer.extras.held_to(job.request.roles, partial(_tokens, claim))
    result.unchecked = sorted(extras.unchecked)
    anomalies = (Difference(Reason.RESPONSE_REWRITTEN, d) for d in extras.anomalies[:1])
    bill = note_bill(miscounts(answer.usage, len(answer.artifact.positions)), result)
    differences = *claim.differences, *anomalies, *bill
    return replace(claim, answer=answer, differences=differences)


def check_artifact(
    request: SentRequest,
    artifact: Artifact,
    result: ValidationResponse,
    replay: bool = True,
    usage: Usage | None = None,
    model: str | None = None,
) -> Claim:
    """`model` is another name for the request's, which a router may have put in."""
    request, differences = as_executed(request, artifact)
    rule = draw_rule(request, artifact)
    outcome = _replay(request, artifact, rule, result) if replay else None

    # A contradiction comes first, because it explains a failed replay.
    _check_parameters(request, artifact)
    if outcome and outcome.verdict is Verdict.FRAUD:
        raise CheckFailed(Reason.REPLAY_MISMATCH, f"At {outcome.reason}.")
    for miscount in miscounts(usage, len(artifact.positions)) if usage else ():
        raise as_proof(miscount)
    _check_length(request, len(artifact.positions))
    if (
        artifact.contract.needs_bounded_support
        and not rule.greedy
        and not has_bounded_support(rule.top_k, rule.min_p)
    ):
        raise CheckFailed(
            Reason.UNBOUNDED_SUPPORT,
            f"Contract {artifact.contract_version} needs `top_k` or `min_p`.",
        )
    if outcome and outcome.n_inconclusive:
        raise CheckFailed(Reason.MALFORMED_EVIDENCE, f"At {outcome.reason}.")
    if outcome is None or rule.greedy:
        _check_unreplayed(request, artifact, rule)
    if request.model is not None and artifact.model not in (request.model, model):
        effect = Effect.NOTHING if request.profile else Effect.ANYTHING
        detail = "The artifact names another model."
        differences.append(Difference(Reason.MODEL_DIFFERS, detail, effect))
    return Claim(request, artifact, rule, tuple(differences))


def require_draw(rule: DrawRule) -> None:
    """For a validation that ends after Stage 1."""
    if rule.greedy:
        raise CheckFailed(
            Reason.GREEDY_NEEDS_DISTANCE,
            "A greedy answer has no draw to replay; only Stage 2 can decide it.",
        )


def draw_rule(request: SentRequest, artifact: Artifact) -> DrawRule:
    """The request's values. Those it left to the server are the artifact's."""
    values = {**declared_sampling(artifact.sampling), **request.sampling}
    return DrawRule.from_floats(
        values["temperature"], values["top_p"], int(values["top_k"]), values["min_p"]
    )


def _tokens(claim: Claim) -> list[int]:
    artifact, seed = claim.artifact, claim.request.base_seed
    draws = lay_out_draws(artifact.positions, claim.rule, artifact.contract, seed)
    return draws.tokens.tolist()


def _replay(
    request: SentRequest, artifact: Artifact, rule: DrawRule, result: ValidationResponse
) -> ReplayResult:
    statuses = _statuses(request, artifact, rule)
    outcome = verify_sequence(
        artifact.positions,
        request.base_seed,
        **vars(rule),
        contract_version=artifact.contract_version,
        greedy=rule.greedy,
        confirmed=(statuses == PositionStatus.CONFIRMED).tolist() or None,
    )
    has_gaps = outcome.verdict is Verdict.HONEST and outcome.n_inconclusive
    result.replay = ReplayReport(
        verdict=Verdict.INCONCLUSIVE if has_gaps else outcome.verdict,
        fraud_position=outcome.fraud_position,
        n_honest=outcome.n_honest,
        n_inconclusive=outcome.n_inconclusive,
    )
    return outcome


def _statuses(request: SentRequest, artifact: Artifact, rule: DrawRule) -> np.ndarray:
    """The native core's PositionStatus for each, or none if it cannot read them."""
    drawn = draw_natively(
        artifact.positions, rule, artifact.contract, request.base_seed
    )
    return drawn.statuses if drawn else np.empty(0)


def _check_unreplayed(request: SentRequest, artifact: Artifact, rule: DrawRule) -> None:
    """Hold positions that no replay has read to the contract's syntax."""
    other_keys = {TAIL} if artifact.contract.has_tail else set()
    statuses = _statuses(request, artifact, rule).tolist()
    for index in range(len(artifact.positions)):
        if statuses and statuses[index] != PositionStatus.LEFT_TO_PYTHON:
            continue
        token, logprobs = artifact.positions[index]
        ids = token, *(logprobs.keys() - other_keys)
        finite = set(logprobs.values()) - {"-inf"}
        if not (finite and all(map(is_decimal, finite)) and all(map(is_token_id, ids))):
            raise CheckFailed(
                Reason.MALFORMED_EVIDENCE, f"Position {index} is not well formed."
            )


def _check_parameters(request: SentRequest, artifact: Artifact) -> None:
    if artifact.inference_id != request.inference_id:
        name: str | None = "inference_id"
    elif artifact.seed != str(request.seed):
        name = "seed"
    elif artifact.choice != request.choice:
        name = "seed_domain"
    else:
        name = next(iter(contradicted(request.sampling, artifact)), None)
    if name:
        raise CheckFailed(
            Reason.PARAMETER_MISMATCH, f"The artifact's `{name}` is not the request's."
        )


def _check_length(request: SentRequest, count: int) -> None:
    if request.max_tokens is not None and count > request.max_tokens:
        raise CheckFailed(
            Reason.FINISH_MISMATCH,
            f"The answer has {count} tokens, but `max_tokens` is {request.max_tokens}.",
        )
