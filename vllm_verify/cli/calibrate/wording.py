# SPDX-License-Identifier: Apache-2.0
"""Puts a calibration's summary, and what is wrong with its policy, into sentences."""

from collections.abc import Iterator
from typing import Any

from vllm_verify.cli.calibrate.executors import OUTLIER_FACTOR
from vllm_verify.cli.terminal import table
from vllm_verify.display.text import counted
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION
from vllm_verify.policies.policy import Policy

Summary = dict[str, Any]
_MOST_EXECUTORS = 20


def dangers_to_the_honest(summary: Summary, policy: Policy) -> Iterator[str]:
    held = summary["held_out"]
    if held["fraud"] or held["pool_is_fraud"]:
        yield "It convicts held-out answers. Raise --margin or add more varied answers."
    for each in _outliers(summary):
        if each["nats"] > policy.noise.rms:
            yield (
                f"{each['executor']} is noisier than it allows. If that executor is "
                "honest, add more of its answers or give it a policy of its own. If "
                "not, leave its answers out."
            )


def weaknesses(summary: Summary, policy: Policy, within: int) -> Iterator[str]:
    found = [("a swapped model", summary["tokens_to_convict_a_swap"])]
    found += (
        (each["executor"], each["tokens_to_convict"]) for each in summary["cheats"]
    )
    for name, tokens in found:
        if tokens is None:
            yield f"It does not catch {name}."
        elif tokens > within:
            yield f"It needs {tokens:,} tokens to catch {name}; --within is {within:,}."
    # Under `production`, a swap that follows the seed passes on a recorded top 5.
    is_wide = policy.noise.rms >= PRODUCTION.noise.rms
    if is_wide and summary["has_bare_answers"] and not summary["cheats"]:
        yield (
            "It is as wide as `production`, so without artifacts it may catch no "
            "swapped model. Try it on one with --cheat."
        )
    if untested := summary["held_out"]["untested"]:
        yield f"It could not be tested on {counted(untested, 'held-out answer')}."


def lines(summary: Summary) -> Iterator[str]:
    policy = summary["policy"]
    yield (
        f"Wrote policy {policy['name']!r} to {summary['output']}, fitted to "
        f"{counted(summary['fitted'], 'answer')} ({summary['skipped']} skipped, "
        f"{summary['repeated']} repeated)."
    )
    yield ""
    yield from _noise_lines(summary)
    if (tokens := summary["tokens_to_convict_a_swap"]) is None:
        yield "At this noise, the policy cannot convict a swapped model."
    else:
        yield f"About {tokens} tokens at temperature 1 will convict a swapped model."
        if summary["has_bare_answers"]:
            yield "That is with artifacts. Without them, only --cheat can tell."
    for section in _executor_lines, _cheat_lines, _alarm_lines:
        if own := list(section(summary)):
            yield from ("", *own)
    if summary["problems"]:
        yield "Do not use this policy:"
        yield from (f"  {problem}" for problem in summary["problems"])
    else:
        yield (
            f"Serve with VLLM_VALIDATION_POLICY={summary['output']} to use it, "
            "or give it to vllm-audit with --policy."
        )


def _outliers(summary: Summary) -> list[Summary]:
    return [each for each in summary["executors"] if each["is_outlier"]]


def _executor_lines(summary: Summary) -> Iterator[str]:
    if len(executors := summary["executors"]) == 1:
        yield "All answers are one executor's, so none can be named as an outlier."
        return
    rows: list[list[object]] = [["executor", "answers", "noise, nats", ""]]
    for each in executors[:_MOST_EXECUTORS]:
        nats = "too few" if each["nats"] is None else f"{each['nats']:.3g}"
        mark = "outlier" * each["is_outlier"]
        rows.append([each["executor"], each["answers"], nats, mark])
    yield from table(rows, "<>><")
    if (rest := len(executors) - _MOST_EXECUTORS) > 0:
        yield f"And {rest:,} more, which --json lists."
    if outliers := _outliers(summary):
        yield (
            f"At least {OUTLIER_FACTOR} times as noisy as half of the others: "
            f"{', '.join(each['executor'] for each in outliers)}. "
            "Make sure that they are honest."
        )
    if tokens := summary.get("tokens_without_outliers"):
        yield f"Without them, about {tokens} tokens would convict a swapped model."


def _cheat_lines(summary: Summary) -> Iterator[str]:
    rows: list[list[object]] = [["cheat", "answers", "fraud", "tokens to convict"]]
    for each in summary["cheats"]:
        if (tokens := each["tokens_to_convict"]) is None:
            needed = f"not in {each['tokens']:,}"
        else:
            needed = "about " * each["is_estimate"] + f"{tokens:,}"
        rows.append([each["executor"], each["answers"], each["fraud"], needed])
    if summary["cheats"]:
        yield from table(rows, "<>>>")


def _alarm_lines(summary: Summary) -> Iterator[str]:
    held = summary["held_out"]
    yield (
        f"False alarms on {counted(held['answers'], 'held-out answer')}: "
        f"{held['fraud']} fraud, {held['inconclusive']} inconclusive; "
        f"their log10 evidence adds up to {held['log10_evidence']:+.2f}."
    )
    for alarm in held["false_alarms"]:
        whose = f" ({alarm['executor']})" * (alarm["executor"] != alarm["file"])
        yield f"  {alarm['file']}:{alarm['line']}: {alarm['verdict']}{whose}"
    if flagged := summary["flagged_by_server"]:
        yield (
            f"The server's current policy flags {counted(flagged, 'answer')} used "
            "here. Make sure that they are honest, or the new policy lets a cheat pass."
        )


def _noise_lines(summary: Summary) -> Iterator[str]:
    noise = summary["noise"]
    spikes, stretches = noise["spikes"], noise["stretches"]
    yield f"Honest error in the gap between two logits: {noise['rms']:.3g} nats (rms)."
    yield "An error of 0.1 nats changes a token's odds by about 10%."
    yield f"  Usually: {noise['nats']:.3g} nats"
    yield (
        f"  Spikes: {spikes['factor']:g} times that, at {spikes['share']:.0%} "
        "of positions"
    )
    yield (
        f"  Stretches: {stretches['factor']:g} times that, in {stretches['share']:.0%} "
        f"of runs of {stretches['length']}"
    )
    yield (
        f"The policy allows {summary['policy']['noise']['nats']:.3g} nats. Of the "
        f"built-in ones, `production` allows {PRODUCTION.noise.nats} and the stricter "
        f"`default` allows {DEFAULT.noise.nats}."
    )
