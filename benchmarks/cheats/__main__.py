# SPDX-License-Identifier: Apache-2.0
"""Run every executor against Stage 2, under each of the fork's policies.

About an hour of one core. Logits and scores are kept in --cache, so a second run takes
a minute. After a change to a score or a policy, delete the cache's subfolders.
"""

import argparse
from pathlib import Path

from benchmarks.cheats import report
from benchmarks.cheats.recordings import Recordings
from benchmarks.cheats.trials import Fleet, Groups
from tests.support.cheats.executors import Scene, as_drawn
from tests.support.cheats.noise import RECORDED_NATS
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION
from vllm_verify.policies.fitting import fit_noise, policy_for
from vllm_verify.policies.policy import Policy

_HONEST_ANSWERS = 2000


def cheats_of(fleet: Fleet) -> Groups:
    return (
        fleet.forgers("smaller model")
        | fleet.forgers("int4")
        | fleet.close_copies()
        | fleet.steerers()
        | fleet.other_texts()
    )


def calibrated_on_bfloat16(recordings: Recordings, margin: float) -> Policy:
    answers = (as_drawn(Scene.of(text)).scores for text in recordings.get("honest", 0))
    noise = fit_noise([answer.logprob_error for answer in answers])
    return policy_for(noise, f"margin {margin}", margin, precision_bits=16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("build/cheats"))
    parser.add_argument(
        "--fitting-set",
        action="store_true",
        help="Use the texts that policies may be tuned on, and not the held-out ones.",
    )
    args = parser.parse_args()
    recordings = Recordings(args.cache, held_out=not args.fitting_set)
    quiet = Fleet(recordings, DEFAULT, nats=0)
    noisy = Fleet(recordings, PRODUCTION, RECORDED_NATS)
    honest = {fleet.policy: fleet.honest(_HONEST_ANSWERS) for fleet in (quiet, noisy)}
    cheats = {fleet.policy: cheats_of(fleet) for fleet in (quiet, noisy)}
    usual, tight = (calibrated_on_bfloat16(recordings, m) for m in (1.5, 1.1))
    experts = [as_drawn(Scene.of(text)).scores for text in recordings.get("experts")]
    mixed = [
        as_drawn(Scene.of(text, "experts, bfloat16")).scores
        for text in recordings.get("experts")
    ]

    report.print_honest(
        [
            ("bfloat16", DEFAULT, honest[DEFAULT]),
            ("bfloat16", usual, honest[DEFAULT]),
            ("bfloat16", tight, honest[DEFAULT]),
            ("the recorded noise", PRODUCTION, honest[PRODUCTION]),
            ("1.25 times that", PRODUCTION, noisy.honest(_HONEST_ANSWERS, 1.25)),
            ("Granite, FP8 against FP8", PRODUCTION, experts),
            ("Granite, bfloat16 against FP8", PRODUCTION, mixed),
        ]
    )
    for policy, groups in cheats.items():
        report.print_cheats(groups, policy)
    pooled = "int8", "int4, best forgery", "smaller model, best forgery"
    report.print_pools(
        (name, policy, cheats[policy][name]) for policy in cheats for name in pooled
    )


if __name__ == "__main__":
    main()
