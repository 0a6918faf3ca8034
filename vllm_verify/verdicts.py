# SPDX-License-Identifier: Apache-2.0
"""The words of a result: draws, verdicts, faults, and the reason codes."""

from enum import Flag, StrEnum, auto


class Verdict(StrEnum):
    HONEST = "honest"
    FRAUD = "fraud"
    INCONCLUSIVE = "inconclusive"


class Draw(StrEnum):
    """How the executor is expected to have picked its tokens."""

    CONTRACT = "contract"
    VLLM = "vllm"
    """By stock vLLM's seeded noise."""
    ANY = "any"
    """By any exact sampler."""


class Fault(StrEnum):
    EXECUTOR = "executor"
    VALIDATOR = "validator"
    UNKNOWN = "unknown"


_FRAUD = Verdict.FRAUD, Fault.EXECUTOR
_EXECUTOR = Verdict.INCONCLUSIVE, Fault.EXECUTOR
_VALIDATOR = Verdict.INCONCLUSIVE, Fault.VALIDATOR
_UNKNOWN = Verdict.INCONCLUSIVE, Fault.UNKNOWN


class Reason(StrEnum):
    """Why an answer is not honest. The codes are stable."""

    verdict: Verdict
    fault: Fault

    def __new__(cls, code: str, outcome: tuple[Verdict, Fault]) -> "Reason":
        member = str.__new__(cls, code)
        member._value_ = code
        member.verdict, member.fault = outcome
        return member

    REPLAY_MISMATCH = "replay_mismatch", _FRAUD
    PARAMETER_MISMATCH = "parameter_mismatch", _FRAUD
    USAGE_MISMATCH = "usage_mismatch", _FRAUD
    TEXT_MISMATCH = "text_mismatch", _FRAUD
    FINISH_MISMATCH = "finish_mismatch", _FRAUD
    DISTANCE_EXCEEDED = "distance_exceeded", _FRAUD

    MALFORMED_RESPONSE = "malformed_response", _EXECUTOR
    MISSING_EVIDENCE = "missing_evidence", _EXECUTOR
    MALFORMED_EVIDENCE = "malformed_evidence", _EXECUTOR
    UNKNOWN_CONTRACT = "unknown_contract", _EXECUTOR
    UNBOUNDED_SUPPORT = "unbounded_support", _EXECUTOR
    TOKEN_NOT_ALLOWED = "token_not_allowed", _EXECUTOR
    OFFERS_LESS = "offers_less", _EXECUTOR

    GREEDY_NEEDS_DISTANCE = "greedy_needs_distance", _VALIDATOR
    DISTANCE_UNAVAILABLE = "distance_unavailable", _VALIDATOR
    LIMIT_EXCEEDED = "limit_exceeded", _VALIDATOR
    VALIDATOR_ERROR = "validator_error", _VALIDATOR
    SELF_CHECK_FAILED = "self_check_failed", _VALIDATOR
    PROFILE_DIFFERS = "profile_differs", _VALIDATOR
    REFERENCE_FAILED = "reference_failed", _VALIDATOR
    NOT_COMPARED = "not_compared", _VALIDATOR
    NOT_SAMPLED = "not_sampled", _VALIDATOR

    BAD_SIGNATURE = "bad_signature", _UNKNOWN
    INCOMPLETE_STREAM = "incomplete_stream", _UNKNOWN
    ERROR_RESPONSE = "error_response", _UNKNOWN
    SEED_ROUNDED = "seed_rounded", _UNKNOWN
    MODEL_DIFFERS = "model_differs", _UNKNOWN
    REQUEST_DIFFERS = "request_differs", _UNKNOWN
    DEFAULTS_DIFFER = "defaults_differ", _UNKNOWN
    PROMPT_DIFFERS = "prompt_differs", _UNKNOWN
    PROMPT_UNSTABLE = "prompt_unstable", _UNKNOWN
    SETUP_DIFFERS = "setup_differs", _UNKNOWN
    RESPONSE_REWRITTEN = "response_rewritten", _UNKNOWN
    TEXT_AMBIGUOUS = "text_ambiguous", _UNKNOWN
    DISTANCE_SUSPECT = "distance_suspect", _UNKNOWN
    PARTIAL_EVIDENCE = "partial_evidence", _UNKNOWN
    DRAW_DIFFERS = "draw_differs", _UNKNOWN
    SETTING_IGNORED = "setting_ignored", _UNKNOWN
    BILL_DIFFERS = "bill_differs", _UNKNOWN
    TEXT_DIFFERS = "text_differs", _UNKNOWN


class Effect(Flag):
    """What a difference can change in an answer."""

    NOTHING = 0
    OMISSION = auto()
    """Some of the tokens' text is left out, or punctuated in another way."""
    WORDING = auto()
    ENDING = auto()
    TOKENS = auto()
    """The model's distribution."""
    VOCABULARY = auto()
    """Which ids there are, and how many of them the prompt has."""

    DELIVERY = OMISSION | WORDING | ENDING
    ANYTHING = DELIVERY | TOKENS | VOCABULARY


# What must have been different for a check to fail on an honest answer.
_EFFECTS = {
    Reason.MALFORMED_EVIDENCE: Effect.VOCABULARY,
    Reason.FINISH_MISMATCH: Effect.ENDING,
    Reason.TOKEN_NOT_ALLOWED: Effect.TOKENS,
    Reason.DISTANCE_EXCEEDED: Effect.TOKENS,
    Reason.DISTANCE_SUSPECT: Effect.TOKENS,
    Reason.DRAW_DIFFERS: Effect.TOKENS,
    Reason.DEFAULTS_DIFFER: Effect.TOKENS,
    Reason.SETTING_IGNORED: Effect.TOKENS,
}

# No promise about the request can rule these out.
_BEYOND_A_PIN = (
    Reason.BAD_SIGNATURE,
    Reason.INCOMPLETE_STREAM,
    Reason.ERROR_RESPONSE,
    Reason.PROMPT_UNSTABLE,
    Reason.PARTIAL_EVIDENCE,
)


class CheckFailed(Exception):
    """Ends a validation with a verdict other than honest."""

    expected_text: str | None = None

    def __init__(
        self,
        reason: Reason,
        detail: str,
        fault: Fault | None = None,
        effect: Effect | None = None,
    ) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
        self.fault = fault or reason.fault
        self.effect = effect or _EFFECTS.get(reason, Effect.NOTHING)

    def fault_under_pin(self) -> Fault:
        """A pinned profile leaves nobody but the executor to explain most things."""
        is_open = self.fault is Fault.UNKNOWN and self.reason not in _BEYOND_A_PIN
        return Fault.EXECUTOR if is_open else self.fault


class BadRequest(ValueError):
    """The caller's own input is wrong, so there is no verdict."""


class UnknownModel(BadRequest):
    """The request is for a model that the validator does not have."""
