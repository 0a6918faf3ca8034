# SPDX-License-Identifier: Apache-2.0
"""`calibrate`: a policy from honest answers, tested on some kept back."""

import argparse
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np
import pydantic

from vllm_verify.commands.calibrate.samples import Sample, from_pairs, from_server
from vllm_verify.commands.exits import CommandError, Exit
from vllm_verify.commands.files import check_output
from vllm_verify.commands.retrying import OwnJudge
from vllm_verify.commands.terminal import json_line, table
from vllm_verify.evidence.betting import judge
from vllm_verify.evidence.pool import Pool
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION
from vllm_verify.policies.fitting import (
    fit_noise,
    fit_noise_to_draws,
    long_answers,
    policy_for,
)
from vllm_verify.policies.mean_fitting import DEFAULT_POLICY, fit_policy
from vllm_verify.policies.policy import BasePolicy, NoisePolicy, error_range
from vllm_verify.policies.power import tokens_to_convict_a_swap
from vllm_verify.rendering.text import counted, printable
from vllm_verify.verdicts import Verdict
from vllm_verify.wire.request import Case


def run(
    args: argparse.Namespace,
    out: TextIO,
    kind: type[Case] = Case,
    own_judge: OwnJudge | None = None,
) -> Exit:
    path = check_output(args.output, args.files)
    options = {
        "name": args.name or path.stem,
        "false_fraud_bound": args.false_fraud_bound,
    }
    _check_options(options, args, own_judge is not None)
    counts: Counter[str] = Counter()
    samples = (
        from_pairs(args, counts)
        if args.pairs
        else from_server(args, counts, kind, own_judge)
    )
    held_count = math.ceil(round(len(samples) * args.held_out, 9))
    held_out, fitted = samples[:held_count], samples[held_count:]
    fit = _fit_means if args.format == 1 else _fit_noise
    try:
        policy, findings = fit(fitted, margin=args.margin, **options)
    except ValueError as error:
        raise CommandError(
            f"No policy written: {error}. Of {counted(len(samples), 'usable answer')}, "
            f"{held_count} are held out."
        ) from None
    policy.save(path)

    summary: dict[str, Any] = {
        "object": "calibration",
        "output": args.output,
        "policy": policy.model_dump(mode="json"),
        "fitted": len(fitted),
        **{key: counts[key] for key in ("skipped", "repeated", "flagged_by_server")},
        **findings,
        "held_out": _false_alarms(held_out, policy),
    }
    lines = [json_line(summary)] if args.json else map(printable, _as_lines(summary))
    print(*lines, sep="\n", file=out)
    alarms = summary["held_out"]
    return Exit.FRAUD if alarms[Verdict.FRAUD] or alarms["pool_is_fraud"] else Exit.OK


def _check_options(
    options: dict[str, Any], args: argparse.Namespace, can_judge: bool
) -> None:
    """Before any prefill is spent."""
    if (args.pairs and args.url) or not (args.pairs or args.url or can_judge):
        raise CommandError("Give either --url or --pairs.")
    if args.pairs and args.format == 1:
        raise CommandError("--pairs can fit only format 2.")
    if args.format == 1 and args.draw not in (None, "contract"):
        raise CommandError(f"--draw {args.draw} can fit only format 2.")
    if args.margin < 1:
        raise CommandError("--margin must be at least 1.")
    try:
        NoisePolicy.model_validate(DEFAULT.model_dump() | options)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        option = str(problem["loc"][0]).replace("_", "-")
        raise CommandError(f"--{option}: {problem['msg']}.") from None


def _fit_noise(
    samples: list[Sample], **options: Any
) -> tuple[BasePolicy, dict[str, Any]]:
    answers = long_answers([sample.scores for sample in samples])
    errors = [error_range(scores, "logprobs").least for scores in answers]
    if all(np.isnan(each).all() for each in errors):
        noise = fit_noise_to_draws([error_range(s, "draws") for s in answers])
    else:
        noise = fit_noise(errors)
    # Answers that do not say may be from quantised nodes, whose noise was then fitted.
    bits = (sample.precision_bits or PRODUCTION.precision_bits for sample in samples)
    policy = policy_for(
        noise, precision_bits=min(DEFAULT.precision_bits, *bits), **options
    )
    uncertainty = np.concatenate([scores.uncertainty for scores in answers])
    return policy, {
        "noise": {**noise.model_dump(), "rms": noise.rms},
        "tokens_to_convict_a_swap": tokens_to_convict_a_swap(
            policy, noise, uncertainty
        ),
    }


def _fit_means(
    samples: list[Sample], **options: Any
) -> tuple[BasePolicy, dict[str, Any]]:
    return fit_policy([sample.scores for sample in samples], **options), {}


def _false_alarms(held_out: list[Sample], policy: BasePolicy) -> dict[str, Any]:
    judged = [(place, judge(scores, policy)) for place, scores, _ in held_out]
    verdicts = Counter(judgement.verdict for _, judgement in judged)
    pool = Pool(policy.false_fraud_bound).extend(j.log10_evidence for _, j in judged)
    return {
        "answers": len(held_out),
        **{verdict: verdicts[verdict] for verdict in Verdict},
        "log10_evidence": pool.log10_evidence,
        "pool_is_fraud": pool.is_fraud,
        "false_alarms": [
            {"file": place.file, "line": place.line, "verdict": judgement.verdict}
            for place, judgement in judged
            if judgement.verdict is not Verdict.HONEST
        ],
    }


def _as_lines(summary: dict[str, Any]) -> Iterator[str]:
    policy, held = summary["policy"], summary["held_out"]
    yield (
        f"Wrote policy {policy['name']!r} to {summary['output']}, fitted to "
        f"{counted(summary['fitted'], 'answer')} ({summary['skipped']} skipped, "
        f"{summary['repeated']} repeated)."
    )
    yield ""
    yield from _noise_lines(summary) if "noise" in summary else _mean_lines(policy)
    yield ""
    yield (
        f"False alarms on {counted(held['answers'], 'held-out answer')}: "
        f"{held['fraud']} fraud, {held['inconclusive']} inconclusive; "
        f"pooled log10 evidence {held['log10_evidence']:+.2f}."
    )
    for alarm in held["false_alarms"]:
        yield f"  {alarm['file']}:{alarm['line']}: {alarm['verdict']}"
    if flagged := summary["flagged_by_server"]:
        yield (
            f"The server's current policy flags {counted(flagged, 'answer')} used "
            "here. Make sure that they are honest, or the new policy lets a cheat pass."
        )
    if held["fraud"] or held["pool_is_fraud"]:
        yield "Do not use this policy: raise --margin or add more varied answers."
    else:
        yield (
            f"Serve with VLLM_VALIDATION_POLICY={summary['output']} to use it, "
            "or give it to vllm-audit with --policy."
        )


def _noise_lines(summary: dict[str, Any]) -> Iterator[str]:
    noise, tokens = summary["noise"], summary["tokens_to_convict_a_swap"]
    spikes, stretches = noise["spikes"], noise["stretches"]
    yield f"Honest error in the gap between two logits: {noise['rms']:.3g} nats (rms)."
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
        f"The policy grants {summary['policy']['noise']['nats']:.3g} nats (`default` "
        f"grants {DEFAULT.noise.nats}, and `production` {PRODUCTION.noise.nats})."
    )
    if tokens is None:
        yield "At this noise, the policy cannot convict a swapped model."
    else:
        yield f"About {tokens} tokens at temperature 1 will convict a swapped model."


def _mean_lines(policy: dict[str, Any]) -> Iterator[str]:
    rows: list[list[object]] = [["score", "floor", "clip", "honest mean", "reference"]]
    for bet, reference in zip(policy["bets"], DEFAULT_POLICY.bets, strict=True):
        numbers = bet["floor"], bet["clip"], bet["honest_mean"], reference.honest_mean
        name = bet["score"] + ", by uncertainty" * bet["by_uncertainty"]
        rows.append([name, *(f"{number:.3g}" for number in numbers)])
    yield from table(rows, "<>>>>")
