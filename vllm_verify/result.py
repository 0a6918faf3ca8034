# SPDX-License-Identifier: Apache-2.0
"""The validation result, as the endpoint and the command line return it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from vllm_verify.verdicts import BadRequest, CheckFailed, Draw, Fault, Reason, Verdict

TokenSource = Literal["token_ids", "logprobs", "text"]
ErrorSource = Literal["greedy", "seed", "promised", "logprobs"]
Control = Literal["sound", "none", "failed"]

logger = logging.getLogger(__name__)


def _if_given(description: str | None = None, default: Any = None) -> Any:
    """A field that the JSON leaves out while it has its default."""
    return Field(default, exclude_if=lambda v: v == default, description=description)


class ReplayReport(BaseModel):
    verdict: Verdict
    fraud_position: int
    n_honest: int
    n_inconclusive: int


class _Open(BaseModel):
    """It keeps the fields that a newer validator adds."""

    model_config = ConfigDict(extra="allow")


class PositionScores(BaseModel):
    """Unclipped scores, one value per completion token. Under the contract's draw, a
    score is null only where its description says so."""

    text: list[str]
    mae: list[float | None] = []
    total_variation: list[float | None] = []
    draw_gap: list[float | None] = []
    support_error: list[float | None] = []
    tail_gap: list[float | None] = Field(
        default=[], description="Null outside the tail."
    )
    overclaim: list[float | None] = []
    uncertainty: list[float] = Field(
        default=[],
        description="The chance that two draws from the validator's model differ.",
    )
    least_error: list[float | None] = Field(
        default=[],
        description="From this error in the logits, in nats, up to `most_error`, the "
        "draw gives the reported token. At most 0 if it does so with no error.",
    )
    most_error: list[float | None] = []
    centring_error: list[float | None] = Field(
        default=[],
        description="The error that has the same effect as a random number of 1/2.",
    )
    least_tail_error: list[float | None] = Field(
        default=[], description="The same for the draw inside the tail, or null."
    )
    most_tail_error: list[float | None] = []
    logprob_error: list[float | None] = Field(
        default=[],
        description="The reported error in the gap between the two likeliest listed "
        "tokens. Null if the second is too unlikely to compare.",
    )
    rarity: list[float | None] = _if_given(
        "Where no seed fixes the token: the chance of one this unlikely.", default=[]
    )
    expected: list[str | None] = _if_given(
        "Where the real model picks another token: that one's text. With "
        "no seed, it is the likeliest token, and only where the reported one is rare.",
        default=[],
    )

    def __getitem__(self, name: str) -> list[Any]:
        return getattr(self, name)


class Likelihoods(BaseModel):
    """Of one answer, under each size of error in `evidence.error_sizes.SIZES`."""

    of_sizes: list[float]
    excused: list[float] | None = _if_given(
        "The same, at the temperature that suits it best or with no regard to the seed."
    )
    strictly: list[float] | None = _if_given(
        "The same with no benefit of the doubt, which is what may clear an executor."
    )
    log_prior: float = Field(
        default=0, description="Of the draw that was picked, among all that were tried."
    )
    accuses: bool = Field(
        default=True, description="False where our own tokenising may be the cause."
    )
    is_followed: bool = Field(
        default=True, description="Whether the tokens seem to follow the draw at all."
    )


class Lines(BaseModel):
    """What an executor's error is held to, in nats."""

    ok_below: float
    suspect_above: float


class Fit(_Open):
    """How near an answer is to the reference, for a ledger. It convicts nobody."""

    tokens: int
    doubtful_tokens: int = _if_given(
        "Those of them in calls that could not be rebuilt for sure.", default=0
    )
    errors: dict[ErrorSource, Likelihoods] = {}
    greedy_matches: int | None = _if_given(
        "For a greedy answer: how many of its tokens the reference would pick too."
    )
    key: str | None = _if_given("Equal for bare answers that may share their errors.")
    granted_nats: float = Field(default=0, description="The policy's noise.")
    reference_nats: float | None = _if_given("The reference's own, as measured.")
    lines: Lines | None = _if_given("Those that the answer was held to.")
    temperature: float | None = _if_given("The request's, or else the default.")
    log_likelihoods: list[float] | None = _if_given("Of each of a grid of them.")
    log10_evidence_of_padding: float | None = _if_given(
        "That the end token was held back."
    )


class Finding(_Open):
    """Something wrong that proves no fraud, such as a bill that is too high."""

    kind: str
    size: int = Field(description="In tokens, or for `wording` in characters.")
    detail: str
    cause: str | None = _if_given("Equal for findings of a kind that are alike.")
    is_providers: bool | None = _if_given(
        "True where neither the model nor the request can be the cause."
    )
    log10_evidence: float | None = _if_given("Where chance can be the cause.")


class DistanceReport(_Open):
    verdict: Verdict = Verdict.INCONCLUSIVE
    mae: float | None = None
    total_variation: float | None = None
    draw_gap: float | None = None
    support_error: float | None = None
    """Null where an answer with no artifact does not report enough."""
    log10_evidence: float
    policy: str = ""
    counts: bool = Field(
        default=False,
        description="False if a difference between the two parties could have "
        "caused the evidence. Add up only evidence that counts.",
    )
    log10_evidence_as_asked: float | None = _if_given(
        "For a bare answer with no pin: the evidence if the executor had "
        "this server's defaults and the named draw. It convicts nobody."
    )
    log10_evidence_as_drawn: float | None = _if_given(
        "For such an answer: the evidence that holds even if the executor ignored "
        "`temperature`. A ledger adds up this one."
    )
    log10_evidence_of_logprobs: float | None = _if_given(
        "The part of that which rests on reported logprobs, and on no random number."
    )
    opening: str | None = _if_given("Equal for answers to one prompt that begin alike.")
    counts_if_same_prompt: bool | None = _if_given(
        "For a plain request: whether only another prompt could excuse the evidence."
    )
    other_prompt: Finding | None = _if_given(
        "The prompt that the executor's count points to, where one answer cannot tell."
    )
    fit: Fit | None = _if_given("Absent where the two parties' contexts differ.")
    positions: PositionScores | None = _if_given()


class Passage(_Open):
    """A run of an answer's tokens. A ledger counts each `context` once."""

    context: str
    log10_evidence: dict[str, float] = Field(description="For each bet.")
    log10_support: float = Field(description="That it is nearer the claimed model.")


class Resemblance(_Open):
    """Whether an answer is nearer a suspect than the claimed model."""

    name: str
    log10_evidence: float = 0.0
    control: Control = Field(
        default="none",
        description="Whether answers that are known to be honest are clearly nearer "
        "the claimed model.",
    )
    counts: bool = Field(
        default=False,
        description="False if the prompts may differ, or if the two models are as "
        "close as honest noise. Then it can name the suspect, but not convict.",
    )
    problem: str | None = _if_given("Why the two were not compared.")
    logprob_errors: tuple[float, float] | None = _if_given(
        "Of the reported logprobs, in nats: against the claimed model, and the suspect."
    )
    passages: list[Passage] = []

    def withdraw(self, problem: str) -> None:
        """Its control has failed."""
        self.control, self.problem = "failed", problem
        self.log10_evidence, self.passages, self.counts = 0.0, [], False


class BaselinePlace(BaseModel):
    id: str
    size: int
    index: int | None = Field(description="Of the question, if the baseline has it.")


class GreedyComparison(_Open):
    baseline: BaselinePlace | None = _if_given("If one stood in for the reference.")


class ValidationResponse(_Open):
    object: Literal["validation"] = "validation"
    verdict: Verdict = Verdict.INCONCLUSIVE
    reason: Reason | None = None
    detail: str | None = None
    fault: Fault | None = None
    is_past_line: bool | None = _if_given(
        "True where only `distance.fit.lines` withhold `honest`, so wider ones may not."
    )
    digest: str | None = None
    text_checked: bool = Field(
        default=False,
        description="Whether the delivered text was shown to follow from the "
        "tokens. That takes a tokenizer, so only a server does it.",
    )
    unchecked: list[str] = Field(
        default=[],
        description="What nothing vouches for: fields of the response and, with no "
        "artifact, parts of the request. Empty if Stage 1 did not pass.",
    )
    draw: Draw = Draw.CONTRACT
    token_source: TokenSource | None = _if_given(
        "Where the tokens of an answer with no artifact came from."
    )
    sampler: str | None = _if_given("Which of stock vLLM's seeded draws it follows.")
    policy: str | dict[str, Any] | None = _if_given("The one that the body chose.")
    findings: list[Finding] = _if_given(default=[])
    expected_text: str | None = _if_given(
        "Where the text differs: the reasoning, content and calls that the tokens give."
    )
    replay: ReplayReport | None = None
    distance: DistanceReport | None = None
    lineup: list[Resemblance] = _if_given(default=[])
    greedy: GreedyComparison | None = _if_given(
        "Present if the reference had only a greedy answer of its own to compare."
    )
    recording: dict[str, Any] | None = _if_given(
        "With `record`: the policy, and all that the model told the judge."
    )
    choices: list["ValidationResponse"] | None = _if_given(
        "With `n` above 1, each one's result. The rest is the worst's."
    )

    @contextmanager
    def concluding(self, is_pinned: bool = False) -> Iterator[None]:
        """Set the verdict from how the block ends: honest only if nothing is raised."""
        try:
            yield
        except BadRequest:
            raise
        except CheckFailed as failure:
            self.conclude(failure.reason, failure.detail)
            if failure.expected_text is not None:
                self.expected_text = failure.expected_text
            self.fault = failure.fault_under_pin() if is_pinned else failure.fault
        except Exception as error:
            # The message may quote the answer, which stays out of logs.
            name = type(error).__name__
            logger.error(
                "Validation failed with %s",
                name,
                exc_info=(Exception, Exception(name), error.__traceback__),
            )
            self.conclude(Reason.VALIDATOR_ERROR, f"The validator failed: {name}.")
        else:
            self.verdict = Verdict.HONEST

    def conclude(self, reason: Reason, detail: str) -> None:
        self.verdict, self.fault = reason.verdict, reason.fault
        self.reason, self.detail, self.is_past_line = reason, detail, None
