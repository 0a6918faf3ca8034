# SPDX-License-Identifier: Apache-2.0
"""Why a provider has its state, and what to do next, in a sentence each."""

from vllm_verify.display.text import counted
from vllm_verify.evidence.error_meter import Estimate
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.evidence.lines import FLOORS
from vllm_verify.evidence.lineup import Likeness
from vllm_verify.evidence.model_record import ModelRecord

Advice = tuple[str, str]
_SHOW = "Stop sending it work, and send it the evidence."
AFTER_A_FINDING = "Show it the answers with this finding, and ask for the cause."
_PROBE = "Probe it: answers at temperature 0 tell the most."
_RESEMBLES = "Its answers are nearer to {} than to the model that it sells."
_MEASURED_BY = {
    "promised": "the tokens that its seed fixes",
    "seed": "the tokens that its seed fixes",
    "greedy": "its greedy tokens",
    "logprobs": "its own logprobs",
}
# After this many answers that tell nothing, more of the same will not help.
_FUTILE_ANSWERS = 4
# An honest provider has nearly always been cleared by this many that could clear it.
_AMPLE_ANSWERS = 20
_UNVERIFIABLE: dict[str, Advice] = {
    "prompt_differs": (
        (
            "its prompt is not the real model's, most likely because of another chat "
            "template or a hidden system prompt"
        ),
        "Ask for its chat template, and send a system message of your own.",
    ),
    "partial_evidence": (
        "they hide tokens, most likely reasoning",
        "Ask it to support `return_token_ids` or `logprobs`.",
    ),
    "offers_less": (
        "it gives less than the `draw` or `profile` that you have set",
        "Ask what has changed, or remove that setting.",
    ),
}


def of_fraud(ledger: Ledger) -> Advice:
    if not ledger.evidence_convicts:
        return "It delivered or billed something that its own tokens contradict.", _SHOW
    deed = "It did not run the model as asked."
    if ledger.lineup_convicts:
        deed = _RESEMBLES.format(ledger.resembles)
    chance = "The chance that an honest provider is ever accused like this is at most"
    return f"{deed} {chance} 1 in {1 / ledger.false_fraud_bound:,.0f}.", _SHOW


def of_suspect(ledger: Ledger) -> Advice:
    if name := ledger.nearest_suspect:
        return _of_likeness(name, ledger.lineup[name])
    for record in ledger.models.values():
        if record.accused_by and (error := record.error):
            why = (
                "It differs from the real model. "
                f"Measured on {_MEASURED_BY[record.accused_by]}, its error is "
                f"{record.error_in_words}. It is at least {error.low:.2f}, and more "
                f"than {record.lines.suspect_above:.2f} is suspect here."
            )
            return why, _to_settle(record, error)
    if ledger.plain.raised_at:
        why = (
            "Its answers to plain requests are far from the model's. Only another "
            "prompt or temperature than the request's could excuse that."
        )
        return why, "Ask for its chat template, and whether it follows `temperature`."
    return "There is evidence against it, but no proof yet.", _PROBE


def _to_settle(record: ModelRecord, error: Estimate) -> str:
    """Only the steps that could change its state."""
    steps = ["Send it the evidence, and ask which checkpoint and precision it serves."]
    if max(error.estimate, record.lines.suspect_above) < FLOORS[8]:
        steps.append(
            "If you bought 8 bits, set `--precision 8`. If other hardware may be the "
            "cause, mark an honest provider on such hardware as `trusted`."
        )
    elif not record.granted_nats:
        steps.append("Proof takes a reference that scores prompts, such as stock vLLM.")
    else:
        steps.append(
            "For proof, serve the model that you think it runs, and name that with "
            "`--suspect NAME=URL`."
        )
    return " ".join(steps)


def _of_likeness(name: str, likeness: Likeness) -> Advice:
    if not likeness.is_named:
        why = f"Its answers lean toward {name}, but that may be chance."
        return why, "Keep sending requests."
    named = _RESEMBLES.format(name)
    if likeness.control != "sound":
        return (
            f"{named} It is not known yet whether an honest provider's would be too.",
            "Add a provider that you know to be honest, with `trusted = true`.",
        )
    step = (
        "Keep sending requests. If this lasts, its prompts may differ, or the two "
        "models are too alike for this policy: run `vllm-audit calibrate`."
    )
    return f"{named} Too few of them could prove it.", step


def of_unverifiable(ledger: Ledger) -> Advice:
    reason = max(ledger.reasons, key=ledger.reasons.__getitem__)
    usual = f"most have the reason `{reason}`", "Open one of them to see the detail."
    cause, step = _UNVERIFIABLE.get(reason, usual)
    return f"Too many answers cannot be checked: {cause}. That proves no fraud.", step


def of_unjudged(ledger: Ledger, reasons: dict[str, int]) -> Advice:
    if ledger.reasons:
        return of_unverifiable(ledger)
    if not ledger.models and not ledger.recent_answers:
        return "Its error has not been measured yet.", "Keep sending requests."
    if reasons:
        return (
            "Too many recent answers could not be judged, through no fault of its own.",
            f"Open one with the reason `{max(reasons, key=reasons.__getitem__)}`.",
        )
    return (
        "Too many of its tool calls could not be rebuilt for sure from their text.",
        "Ask it to support `return_token_ids`, and use the chat route.",
    )


def of_failing(record: ModelRecord) -> Advice | None:
    """Where more of the same answers will not earn it `ok`."""
    if record.cleared_by:
        return None
    tried = max(
        (m.answers for s, m in record.meters.items() if s != "logprobs"), default=0
    )
    error, is_tried = record.error, tried >= _AMPLE_ANSWERS
    if is_tried and error and error.estimate > record.lines.ok_below / 2:
        why = (
            f"It has not reached `ok`. After {counted(tried, 'answer')} its error "
            f"is about {error.estimate:.2f} nats and may be {error.high:.2f}, where "
            f"`ok` allows {record.lines.ok_below:.2f}."
        )
        return why, f"{_PROBE} If that settles nothing, ask which precision it serves."
    if record.answers_without_gain >= _FUTILE_ANSWERS or (is_tried and not error):
        why = (
            "It has not reached `ok`: its latest answers cannot show which model "
            "it runs. That takes new ones at temperature 0, or that follow a seed."
        )
        return why, "Probe it, or leave spot checks on."
    return None


def of_unchecked(ledger: Ledger, record: ModelRecord | None, needed: int) -> Advice:
    more = f"Send about {counted(needed, 'more token')} through the gateway."
    for name in ledger.open_suspects(record) if record else ():
        if problem := ledger.lineup[name].problem:
            return (
                f"It could not be compared with the model {name}. {problem}",
                "Fix that model's server, or take it out of `--suspect` or the config.",
            )
        if record and record.cleared_by:
            return f"It is not ruled out yet that it runs {name}.", more
    if failing := record and of_failing(record):
        return failing
    return "Too few recent tokens have been checked to tell which model it runs.", more


def of_ok(record: ModelRecord) -> Advice:
    source = record.cleared_by
    assert source
    meter = record.meters[source]
    why = (
        f"Measured on {_MEASURED_BY[source]} in {counted(meter.answers, 'answer')}, "
        f"its error is under {meter.high:.2f} nats, and `ok` allows "
        f"{record.lines.ok_below:.2f}."
    )
    return why, "Nothing needs doing."
