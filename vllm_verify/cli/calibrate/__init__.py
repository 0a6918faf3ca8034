# SPDX-License-Identifier: Apache-2.0
"""`calibrate`: a policy from honest answers, tested on some kept back and on cheats."""

import argparse
import math
from collections import Counter
from contextlib import closing, nullcontext, suppress
from typing import Any, NamedTuple, TextIO

import numpy as np
import pydantic

from vllm_verify.cli.calibrate import wording
from vllm_verify.cli.calibrate.executors import compare_executors
from vllm_verify.cli.calibrate.samples import ScoredAnswer, from_pairs, from_server
from vllm_verify.cli.calibrate.trials import Trial
from vllm_verify.cli.exits import CommandError, Exit
from vllm_verify.cli.files import check_output
from vllm_verify.cli.retrying import OwnJudge, Retrying
from vllm_verify.cli.terminal import json_line
from vllm_verify.display.text import printable
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION
from vllm_verify.policies.fitting import fit_noise, noise_range_of_draws, policy_for
from vllm_verify.policies.noise import Noise
from vllm_verify.policies.policy import Policy, error_range
from vllm_verify.policies.power import tokens_to_convict_a_swap
from vllm_verify.saved.text import check_inputs, display_name
from vllm_verify.wire.request import Job

MIN_CALIBRATION_ANSWERS = 10
MIN_CALIBRATION_POSITIONS = 32
_LEAST_FITTED = 5


class Fitted(NamedTuple):
    policy: Policy
    noise: Noise
    """What was found, before the margin."""
    tokens_to_convict_a_swap: int | None


def run(
    args: argparse.Namespace,
    out: TextIO,
    kind: type[Job] = Job,
    own_judge: OwnJudge | None = None,
) -> Exit:
    check_inputs(inputs := [*args.files, *args.cheat])
    path = check_output(args.output, inputs)
    options = {
        "name": args.name or path.stem,
        "false_fraud_bound": args.false_fraud_bound,
    }
    _check_options(options, args, own_judge is not None)
    counts: Counter[str] = Counter()
    connecting = nullcontext() if args.pairs else closing(Retrying(args, own_judge))
    with connecting as client:

        def gather(files: list[str], counts: Counter[str]) -> list[ScoredAnswer]:
            if client is None:
                return from_pairs(files, counts)
            return from_server(files, counts, args, kind, client)

        honest = gather(args.files, counts)
        held_out, fitted = _split(honest, args.held_out)
        options |= {"margin": args.margin, "precision_bits": _precision_bits(honest)}
        try:
            found = _fit(fitted, options)
        except ValueError as error:
            held = f"{len(held_out)} of the {len(honest)} answers are held out"
            raise CommandError(f"No policy written: {error}. {held}.") from None
        cheats = gather(args.cheat, Counter()) if args.cheat else []
        if empty := {*map(display_name, args.cheat)} - {c.place.file for c in cheats}:
            raise CommandError(f"No policy written: {min(empty)} has no usable answer.")
        trial = Trial(found.policy, client, args.concurrency)
        alarms, catches = trial.false_alarms(held_out), trial.catches(cheats)

    executors = compare_executors(honest)
    outliers = {e.executor.identity for e in executors if e.is_outlier}
    summary: dict[str, Any] = {
        "object": "calibration",
        "output": args.output,
        "policy": found.policy.model_dump(mode="json"),
        "fitted": len(fitted),
        **{key: counts[key] for key in ("skipped", "repeated", "flagged_by_server")},
        "has_bare_answers": any(each.body for each in honest),
        "tokens_to_convict_a_swap": found.tokens_to_convict_a_swap,
        "executors": [each.as_json() for each in executors],
        "held_out": alarms,
        "cheats": catches,
        "noise": {**found.noise.model_dump(), "rms": found.noise.rms},
    }
    others = [each for each in fitted if each.executor.identity not in outliers]
    if outliers and others:
        with suppress(ValueError):
            tokens = _fit(others, options).tokens_to_convict_a_swap
            summary["tokens_without_outliers"] = tokens
    unsafe = list(wording.dangers_to_the_honest(summary, found.policy))
    weak = list(wording.weaknesses(summary, found.policy, args.within))
    summary["problems"] = unsafe + weak

    found.policy.save(path)
    lines = map(printable, wording.lines(summary))
    print(*([json_line(summary)] if args.json else lines), sep="\n", file=out)
    return Exit.FRAUD if unsafe else Exit.INCONCLUSIVE if weak else Exit.OK


def _check_options(
    options: dict[str, Any], args: argparse.Namespace, can_judge: bool
) -> None:
    """Before any prefill is spent."""
    if (args.pairs and args.url) or not (args.pairs or args.url or can_judge):
        raise CommandError("Give either --url or --pairs.")
    if args.margin < 1:
        raise CommandError("--margin must be at least 1.")
    try:
        Policy.model_validate(DEFAULT.model_dump() | options)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        option = str(problem["loc"][0]).replace("_", "-")
        raise CommandError(f"--{option}: {problem['msg']}.") from None


def _split(
    samples: list[ScoredAnswer], share: float
) -> tuple[list[ScoredAnswer], list[ScoredAnswer]]:
    """Those to hold out, and those to fit. A short answer is of use only as a test."""
    long = [each for each in samples if each.tokens >= MIN_CALIBRATION_POSITIONS]
    if len(long) < MIN_CALIBRATION_ANSWERS:
        raise CommandError(
            f"No policy written: calibration needs {MIN_CALIBRATION_ANSWERS} answers "
            f"of at least {MIN_CALIBRATION_POSITIONS} tokens, and has {len(long)}."
        )
    count = max(math.ceil(round(len(long) * share, 9)), 1)
    count = sum(each.key <= long[count - 1].key for each in long)
    if (left := len(long) - count) < _LEAST_FITTED:
        raise CommandError(
            f"No policy written: calibration needs {_LEAST_FITTED} answers to fit, "
            f"and has {left}. Lower --held-out, or add answers with other seeds."
        )
    short = [each for each in samples if each.tokens < MIN_CALIBRATION_POSITIONS]
    return long[:count] + short, long[count:]


def _precision_bits(samples: list[ScoredAnswer]) -> int:
    # Answers that do not say may be from quantised nodes, whose noise was then fitted.
    bits = (sample.precision_bits or PRODUCTION.precision_bits for sample in samples)
    return min(DEFAULT.precision_bits, *bits)


def _fit(samples: list[ScoredAnswer], options: dict[str, Any]) -> Fitted:
    answers = [sample.scores for sample in samples]
    errors = [error_range(scores, "logprobs").least for scores in answers]
    if all(np.isnan(each).all() for each in errors):
        # Few errors say little about the size, so take the largest.
        _, noise = noise_range_of_draws([error_range(s, "draws") for s in answers])
    else:
        noise = fit_noise(errors)
    policy = policy_for(noise, **options)
    uncertainty = np.concatenate([scores.uncertainty for scores in answers])
    return Fitted(policy, noise, tokens_to_convict_a_swap(policy, noise, uncertainty))
