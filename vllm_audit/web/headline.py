# SPDX-License-Identifier: Apache-2.0
"""The first screen: is anyone cheating, how sure is that, and what is next."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from vllm_audit.config.routers import split_standing
from vllm_audit.config.settings import Config
from vllm_audit.standing.summary import GRAVEST_FIRST, Summary
from vllm_audit.web import odds
from vllm_audit.web.auditor_health import AuditorHealth

_MOST_NAMES = 2
# Of one provider, and of several.
_CLAIMS = {
    "fraud": ("is cheating.", "are cheating."),
    "suspect": ("may be cheating.", "may be cheating."),
    "unverifiable": ("cannot be checked.", "cannot be checked."),
    "unchecked": ("needs more checking.", "need more checking."),
}


class Headline(NamedTuple):
    """Its sentence is the opening, the names and the claim."""

    state: str
    opening: str
    names: list[str]
    claim: str
    counts: dict[str, int]
    sureness: odds.Sureness
    next_step: str
    about: str | None = None
    """The provider that the last two are about, if the sentence has several."""


def is_gone(summary: Summary, config: Config, started_at: float) -> bool:
    """It is not configured, and nothing of it has come since the gateway began."""
    if not config.providers or split_standing(summary.name)[0] in config.providers:
        return False
    members = summary, *summary.upstreams
    return all(
        s.standing.last_verdict_at < started_at and not s.pending for s in members
    )


def gravest_first(summaries: list[Summary], gone: Collection[str]) -> list[Summary]:
    """A fraud that still gets requests goes before one that does not."""
    return sorted(
        summaries,
        key=lambda s: (
            s.name in gone,
            GRAVEST_FIRST.index(s.state),
            s.deciding_upstream is not None,
            _is_cut_off(s),
            s.name,
        ),
    )


def _is_cut_off(summary: Summary) -> bool:
    actions = summary.actions
    return actions.is_blocked or actions.sent_to not in (None, summary.name)


def next_step(summary: Summary, is_gone: bool = False) -> str:
    if is_gone:
        return "It is not among this gateway's providers, so gets no requests here."
    if _is_cut_off(summary):
        return "It gets no more requests. Send it the evidence."
    return summary.next_step


def headline(ordered: list[Summary], auditor: AuditorHealth) -> Headline:
    if not ordered:
        sureness = odds.Sureness("Nothing is known.", "No answer has been checked.")
        step = "Start the gateway with `--provider NAME=URL`."
        return Headline(
            "unchecked", "No provider is set up.", [], "", {}, sureness, step
        )
    failing = [each for each in ordered if each.is_failing]
    # A router would only repeat what is said of its upstream.
    ordered = [each for each in ordered if not each.deciding_upstream] or ordered
    counts = Counter[str](summary.state for summary in ordered)
    first, state = ordered[0], ordered[0].state
    opening, claim, count = "", "", counts[state]
    names = [summary.name for summary in ordered[:count]]
    if state == "ok" and auditor.has_stopped:
        opening, names = "No sign of cheating so far, but checks have stopped.", []
        state = "unchecked"
    elif state == "ok":
        opening, names = "No sign of cheating.", []
    elif state == "unchecked" and "ok" not in counts:
        opening, names = "It is too early to say.", []
    else:
        opening = "No sign of cheating, but" if state == "unchecked" else ""
        claim = _CLAIMS[state][count > 1]
        if count > _MOST_NAMES:
            names, claim = [], f"{count} providers {claim}"
    # Short of a conviction, a broken auditor is the first thing to put right.
    repair = auditor.next_step if state != "fraud" and auditor.next_step else None
    if failing and first.state == "ok":
        repair = repair or f"{failing[0].name} is failing. {failing[0].next_step}"
    about = first.name if count > 1 and first.state != "ok" else None
    return Headline(
        *(state, opening, names, claim, counts, odds.of_state(first)),
        next_step=repair or next_step(first),
        about=about,
    )
