# SPDX-License-Identifier: Apache-2.0
"""Makes sure, at start-up, that this server would find its own answer honest.

Some models compute other logits in a prefill than when they decode. A validator that
did not know would convict every honest executor.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from enum import Enum

from vllm.entrypoints.openai.validation.measuring import measure_answer
from vllm.entrypoints.openai.validation.rendered import Rendered
from vllm.logger import init_logger
from vllm.sampling_params import RequestOutputKind
from vllm.utils import random_uuid
from vllm.v1.deterministic.params import draw_rule_of
from vllm.v1.sample.deterministic_utils import derive_chain_bound_seed
from vllm.validation.draws import lay_out_draws
from vllm.validation.scoring.scores import score_draws
from vllm.validation.wire.artifact import Artifact, read_artifact
from vllm_verify.evidence import error_sizes
from vllm_verify.evidence.betting import judge
from vllm_verify.evidence.error_meter import likeliest
from vllm_verify.policies.policy import Policy
from vllm_verify.scores.arrays import ScoreArrays
from vllm_verify.verdicts import CheckFailed, Reason, Verdict

logger = init_logger(__name__)

# Twice what DeepSeek-V4.1 keeps of a prefill, which is the longest known window.
NUM_TOKENS = 256
_PROMPT = "Write a long story about a lighthouse."
_ID = "self-check"
_SAMPLING = {"temperature": 1.0, "top_k": 20, "seed": 0, "ignore_eos": True}
_TOO_NARROW = "This server's own answers are noisier than the body's `policy` allows."


# A request of the server's own, with its default settings.
RenderText = Callable[[str], Awaitable[Rendered]]


class SelfCheckOutcome(Enum):
    PREFILL = "Measuring agrees with decoding."
    DECODE = "A prefill disagrees with decoding, so Stage 2 decodes, which is slower."
    FAILED = (
        "This server's own answers are noisier than its policy allows for, so it "
        "gives no Stage 2 verdict."
    )
    NOT_RUN = "This server's self-check could not run. Its log says why."


class SelfCheck:
    def __init__(self, render_text: RenderText, policy: Policy) -> None:
        """Starts at once, beside the server's first requests."""
        self._render_text, self._policy = render_text, policy
        self._scores: ScoreArrays
        """Of its own answer, measured in the last way that it tried."""
        self.own_nats: float | None = None
        """The error of that answer, as an executor's is measured."""
        self._task = asyncio.create_task(self._run())

    async def must_decode(self, chosen: Policy | None = None) -> bool:
        """Wait for the outcome. It raises CheckFailed if Stage 2 is not to be trusted
        under the policy `chosen` for an answer, or else under this server's."""
        if self._task.done() and self._task.result() is SelfCheckOutcome.NOT_RUN:
            self._task = asyncio.create_task(self._run())
        if not self._task.done():
            logger.info_once("A validation is waiting for the self-check to end.")
        outcome = await asyncio.shield(self._task)
        is_other = chosen != self._policy and outcome is not SelfCheckOutcome.NOT_RUN
        if chosen and is_other:
            if not _is_within(self._scores, chosen):
                raise CheckFailed(Reason.SELF_CHECK_FAILED, _TOO_NARROW)
            return outcome is not SelfCheckOutcome.PREFILL
        if outcome in (SelfCheckOutcome.NOT_RUN, SelfCheckOutcome.FAILED):
            raise CheckFailed(Reason.SELF_CHECK_FAILED, outcome.value)
        return outcome is SelfCheckOutcome.DECODE

    async def _run(self) -> SelfCheckOutcome:
        logger.info(
            "The validation self-check is writing up to %d tokens. Validations wait "
            "until it ends, which can take minutes on a CPU.",
            NUM_TOKENS,
        )
        try:
            outcome = await self._try_each_way()
        except Exception:
            logger.exception("The validation self-check could not run.")
            return SelfCheckOutcome.NOT_RUN
        log = logger.info if outcome is SelfCheckOutcome.PREFILL else logger.warning
        log(
            "Validation self-check under policy %r: %s",
            self._policy.name,
            outcome.value,
        )
        return outcome

    async def _try_each_way(self) -> SelfCheckOutcome:
        rendered = await self._render_text(_PROMPT)
        rendered = await rendered.with_sampling(
            {"max_tokens": min(NUM_TOKENS, rendered.room), **_SAMPLING}
        )
        artifact = await _generate(rendered)
        rule, contract = draw_rule_of(rendered.params), artifact.contract
        base_seed = derive_chain_bound_seed(0, _ID)
        draws = lay_out_draws(artifact.positions, rule, contract, base_seed)
        tokens = draws.tokens.tolist()
        for decode in False, True:
            measured = await measure_answer(rendered, tokens, draws.ids, decode)
            self._scores = score_draws(draws, measured, rule, contract)
            sizes = error_sizes.of_reported(self._scores.logprob_error)
            self.own_nats = round(likeliest(sizes), 3)
            if _is_within(self._scores, self._policy):
                return SelfCheckOutcome.DECODE if decode else SelfCheckOutcome.PREFILL
        return SelfCheckOutcome.FAILED


def _is_within(scores: ScoreArrays, policy: Policy) -> bool:
    judgement = judge(scores, policy)
    # Any gain would add up to fraud over a longer answer.
    return judgement.verdict is not Verdict.FRAUD and judgement.log10_evidence <= 0


async def _generate(rendered: Rendered) -> Artifact:
    params = copy.deepcopy(rendered.params)
    params.inference_id, params.output_kind = _ID, RequestOutputKind.FINAL_ONLY
    async for result in rendered.engine.generate(
        rendered.engine_input,
        params,
        f"{_ID}-{random_uuid()}",
        lora_request=rendered.lora,
    ):
        artifact = result.outputs[0].artifact
    return read_artifact(artifact)
