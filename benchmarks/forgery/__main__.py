# SPDX-License-Identifier: Apache-2.0
"""Judges honest nodes and forgers from stored top-5 lists, with `sampler` named."""

import argparse
import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median

import numpy as np

from benchmarks.forgery.texts import LENGTH, texts_of
from benchmarks.tables import print_table
from tests.support.cheats.noise import RECORDED_NATS
from tests.support.gonka_fleet import Node, Text
from vllm_verify.cli.similarity import recorded_similarity
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.policies.policy import Policy
from vllm_verify.result import ValidationResponse
from vllm_verify.verdicts import Verdict
from vllm_verify.wire.request import read_job

# What `calibrate --pairs` finds on 175 pairs from kaitakuai/experiments.
QUIET_NATS = 0.39
# With the margin that `calibrate` adds.
FITTED = PRODUCTION.model_copy(
    update={
        "name": "fitted",
        "noise": PRODUCTION.noise.scaled(1.5 * QUIET_NATS / PRODUCTION.noise.rms),
    }
)
# The writer, whether it follows the seed, and its share of --answers.
EXECUTORS = {
    "Honest": ("real", True, 1),
    "135M, ignoring the seed": ("smaller", False, 0.3),
    "135M, with the seed": ("smaller", True, 0.12),
}
_NUM_POOLS = 20


async def judged(
    node: Node, texts: list[Text], policy: Policy, count: int
) -> tuple[list[ValidationResponse], list[float]]:
    rng, judge = np.random.default_rng(0), Judge(None, policy)
    results, similarities = [], []
    for text in islice(cycle(texts), count):
        body = node.pair(text, rng) | {"sampler": node.sampler}
        results.append(await judge.validate(body))
        similarities.append(recorded_similarity(read_job(body)))
    return results, similarities


def pooled_tokens(results: Sequence[ValidationResponse]) -> Iterator[float]:
    """Until a ledger's evidence convicts, in random orders."""
    rng = np.random.default_rng(0)
    for _ in range(_NUM_POOLS):
        ledger = Ledger()
        for index in rng.permutation(len(results)):
            ledger.add(results[index])
            if ledger.evidence_convicts:
                break
        yield (ledger.distance.raised_at or np.inf) * LENGTH


def rows(args: argparse.Namespace) -> Iterator[list[object]]:
    fleets = (QUIET_NATS, PRODUCTION), (RECORDED_NATS, PRODUCTION), (QUIET_NATS, FITTED)
    for nats, policy in fleets:
        for name, (writer, follows_seed, share) in EXECUTORS.items():
            texts = texts_of(args.cache, writer, held_out=not args.fitting)
            count = round(args.answers * (share if policy is PRODUCTION else 0.12))
            node = Node(nats, follows_seed)
            results, similarities = asyncio.run(judged(node, texts, policy, count))
            verdicts = Counter(result.verdict for result in results)
            order = Verdict.HONEST, Verdict.INCONCLUSIVE, Verdict.FRAUD
            pooled = median(pooled_tokens(results))
            yield [
                *(nats, policy.name, name),
                " / ".join(f"{verdicts[verdict]:,}" for verdict in order),
                f"{pooled:,.0f}" if pooled < np.inf else f"not in {count * LENGTH:,}",
                f"{fmean(similarities):.3f}",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.forgery", description=__doc__
    )
    parser.add_argument("--cache", type=Path, default=Path("build/cheats"))
    parser.add_argument("--answers", type=int, default=2000, help="honest ones a fleet")
    parser.add_argument("--fitting", action="store_true", help="not the held-out texts")
    header = "Noise", "Policy", "Executor", "Verdicts", "Pooled tokens", "Similarity"
    print_table(header, rows(parser.parse_args()))


if __name__ == "__main__":
    main()
