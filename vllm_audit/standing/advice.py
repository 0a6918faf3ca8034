# SPDX-License-Identifier: Apache-2.0
"""Why a provider has its state, and what to do next, in a sentence each."""

from vllm_audit.standing.billing_findings import ProviderFinding
from vllm_audit.standing.error_history import ErrorHistory
from vllm_audit.standing.traffic_classes import CONTRACT, Doubt, TrafficClass
from vllm_verify.display.text import counted
from vllm_verify.evidence.hypotheses import Hypothesis
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.evidence.lineup import Likeness

Advice = tuple[str, str]
_SHOW = "Stop sending it work, and show it the answers that failed."
_PROBE = "Run `vllm-audit probe`, whose greedy prompts tell most."
_RESEMBLES = "Its answers are nearer to the suspect {} than to the model that it sells."
_DOUBTS: dict[Doubt, Advice] = {
    "logprobs": (
        "Its own logprobs are not the model's.",
        (
            "Ask which checkpoint and precision it serves. If it is quantised, use the "
            "policy `production`. If it makes logprobs up, set `logprobs = false`."
        ),
    ),
    "end_token": (
        "It holds back the end token, so its answers run on and cost more.",
        "Read a few long answers, and ask it why they do not end.",
    ),
    "tokens": (
        "Its tokens are too unlikely for the model at any temperature up to 1.",
        f"Set a temperature in your requests. {_PROBE}",
    ),
    "temperature": (
        (
            "Its tokens are too unlikely at the temperature that was asked for: it "
            "ignores `temperature`, or runs another model."
        ),
        "Ask whether it honours `temperature`, and for `logprobs`, which would tell.",
    ),
    "seed": (
        (
            "It follows the seed, but draws other tokens from it than the model would: "
            "it runs another model, or speculates, or has other defaults."
        ),
        "Keep sending requests: an honest one is cleared by more tokens.",
    ),
}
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
    return (
        (
            f"{deed} An honest provider would ever be "
            "accused like this with a chance of at most "
            f"1 in {1 / ledger.false_fraud_bound:,.0f}."
        ),
        _SHOW,
    )


def of_likeness(name: str, likeness: Likeness) -> Advice:
    if not likeness.is_named:
        return (
            f"Its answers lean toward the suspect {name}, but that may be chance.",
            "Keep sending requests.",
        )
    named = _RESEMBLES.format(name)
    if likeness.control != "sound":
        return (
            f"{named} No control shows yet that an honest provider's would not be.",
            "Add a provider that you know to be honest, with `trusted = true`.",
        )
    return (
        f"{named} Too few of them could prove it.",
        (
            "Keep sending requests. If this lasts, its prompts may differ, or the two "
            "models are within the policy's noise: calibrate a policy."
        ),
    )


def of_uncompared(name: str, problem: str) -> Advice:
    return (
        f"It could not be compared with the suspect {name}. {problem}",
        "Mend that suspect, or take it out of the settings.",
    )


def of_errors(errors: ErrorHistory) -> Advice:
    is_alone = errors.oddity == "peers"
    other = errors.peers if is_alone else errors.baseline
    assert errors.current and other
    against = "the other providers have" if is_alone else "it used to be"
    return (
        (
            f"Its error against the reference is {errors.current.estimate:.2f} nats, "
            f"and {against} {other.estimate:.2f}. Hardware can cause that too."
        ),
        "Ask which checkpoint and precision it serves, and add that as a --suspect.",
    )


def of_doubt(doubt: Doubt) -> Advice:
    return _DOUBTS[doubt]


def of_remark(remark: ProviderFinding) -> Advice:
    return (
        remark.detail,
        "Show it the answers with this finding, and ask for the cause.",
    )


def of_evidence() -> Advice:
    return "There is evidence against it, but no proof yet.", f"Wait for more. {_PROBE}"


def of_unverifiable(ledger: Ledger) -> Advice:
    reason = max(ledger.reasons, key=ledger.reasons.__getitem__)
    usual = f"most have the reason `{reason}`", "Open one of them to see the detail."
    cause, step = _UNVERIFIABLE.get(reason, usual)
    return f"Too many answers cannot be checked: {cause}. That proves no fraud.", step


def of_unjudged(reasons: dict[str, int]) -> Advice:
    return (
        "Too many recent answers could not be judged, and not by its own fault.",
        f"Open one with the reason `{max(reasons, key=reasons.__getitem__)}`.",
    )


def of_doubtful_calls() -> Advice:
    return (
        "Too many of its tool calls could not be rebuilt for sure from their text.",
        "Ask it to support `return_token_ids`, and use the chat route.",
    )


def of_unchecked(
    track: TrafficClass | None, tokens_needed: int, has_fixed_seed: bool
) -> Advice:
    more = f"Send about {counted(tokens_needed, 'more token')} through the gateway."
    if track and track.borne_out and track.open_suspects:
        return f"The suspect {track.open_suspects[0]} is not ruled out yet.", more
    if track and track.is_colder:
        return (
            "It draws colder than was asked, and a smaller model would look the same.",
            f"Set a temperature in your requests. {_PROBE}",
        )
    if track and has_fixed_seed and not track.balances.get(Hypothesis.ANY_SAMPLER):
        return "Answers that share a seed count once.", f"Leave `seed` out. {more}"
    return "Too few recent tokens have been checked for a swap to have shown.", more


def of_ok(track: TrafficClass) -> Advice:
    account = track.borne_out or ""
    if account == CONTRACT or Hypothesis.sampler_of(account):
        how = "they are the ones that it draws from the seed"
    elif account == Hypothesis.GREEDY:
        how = "they are its likeliest"
    else:
        how = "they are likely for it, though no seed vouches for them"
    return f"Enough recent tokens fit the model: {how}.", "Nothing needs doing."


def of_temperature(track: TrafficClass, estimate: float) -> ProviderFinding:
    drawn = f"samples at about {estimate:g}" if estimate else "decodes greedily"
    if track.sampling == "left_out":
        detail = f"Where `temperature` is left out, it {drawn}."
    else:
        detail = (
            f"It ignores `temperature`: asked for {track.temperature:g}, it {drawn}."
        )
    return ProviderFinding("temperature", estimate, detail)
