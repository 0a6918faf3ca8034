# SPDX-License-Identifier: Apache-2.0
"""How soon each kind of reference catches SmolLM2-135M that is sold as 360M.

It draws again along the held-out texts of `benchmarks.cheats`, and shares their cache.
The answers have token ids, and no logprobs.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.bare.lists import PROFILE, VOCAB_SIZE, judge_by, lists_of, response_of
from benchmarks.cheats.recordings import Recordings
from benchmarks.tables import print_table
from tests.support.cheats.noise import RECORDED_NATS, with_noise
from tests.support.cheats.recording import Recording
from vllm.v1.deterministic.filters import FilterEdges
from vllm_verify.evidence.pool import fraud_threshold, pooled_evidence
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION
from vllm_verify.policies.policy import Policy
from vllm_verify.result import ValidationResponse
from vllm_verify.samplers import noises
from vllm_verify.verdicts import Draw

WIDTHS = 5, 20, None
_SAMPLING = "temperature", "top_p", "top_k", "min_p"


@dataclass(frozen=True)
class Setting:
    policy: Policy
    nats: float
    draw: Draw
    is_pinned: bool
    temperature: float | None = None
    """With no filter. None takes each text's own sampling."""

    def labels(self) -> list[object]:
        kind = {None: "mixed", 0.0: "greedy", 1.0: "at 1"}[self.temperature]
        pin = "yes" if self.is_pinned else "no"
        return [f"`{self.policy.name}`", f"`{self.draw}`", kind, pin]

    def results(
        self, text: Recording, length: int, rng: np.random.Generator
    ) -> list[ValidationResponse]:
        """Of one answer, for each of WIDTHS."""
        assert text.ids is not None
        job, ids, seed = (
            text.job,
            text.ids[:length].long().numpy(),
            int(rng.integers(2**53)),
        )
        if self.temperature is not None:
            job = job.but(temperature=self.temperature, top_p=1, top_k=0, min_p=0)
        theirs, ours = (text.logits[n][:length].float() for n in ("writer", "real"))
        theirs, ours = with_noise(theirs, ours, self.nats, rng)
        logprobs, rule = theirs.log_softmax(1), job.rule
        if not rule.greedy:
            edge = FilterEdges(logprobs, rule).edge(float(rule.top_p or 1))
            (noise,) = noises("v2", seed, len(job.prompt), ids, VOCAB_SIZE)
            logprobs = logprobs.where(logprobs >= edge, -torch.inf)
            logprobs += float(rule.temperature) * torch.from_numpy(noise)
        columns = logprobs.argmax(1, keepdim=True)
        tokens = np.take_along_axis(ids, columns.numpy(), 1)[:, 0].tolist()
        body = {
            "request": {n: job.request.get(n) for n in _SAMPLING} | {"seed": seed},
            "response": response_of(tokens, job.prompt),
            "draw": self.draw,
            "profile": PROFILE if self.is_pinned else None,
        }
        return [
            judge_by(lists_of(ours, ids, columns, w), job.prompt, body, self.policy)
            for w in WIDTHS
        ]


def _verdicts(results: Sequence[ValidationResponse]) -> str:
    counts = Counter(str(result.verdict) for result in results)
    return " / ".join(str(counts[name]) for name in ("honest", "inconclusive", "fraud"))


def _tokens_to_convict(results: Sequence[ValidationResponse], length: int) -> str:
    """At the mean evidence of a token, if a pool adds it up."""
    rate = (
        np.mean([pooled_evidence(r.distance) for r in results if r.distance]) / length
    )
    return f"{fraud_threshold(1e-6) / rate:,.0f}" if rate > 0 else "never"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("build/cheats"))
    parser.add_argument("--length", type=int, default=256)
    args = parser.parse_args()
    recordings = Recordings(args.cache)
    texts = recordings.get("honest"), recordings.get("smaller model", 1)
    settings = [
        Setting(policy, nats, *rest)
        for policy, nats in ((DEFAULT, 0.0), (PRODUCTION, RECORDED_NATS))
        for rest in (
            (Draw.VLLM, True, None),
            (Draw.ANY, True, 0),
            (Draw.ANY, True, 1),
            (Draw.ANY, False, 1),
        )
    ]

    def row(setting: Setting) -> list[object]:
        rng = np.random.default_rng(0)
        real, cheat = (
            list(zip(*(setting.results(t, args.length, rng) for t in own), strict=True))
            for own in texts
        )
        needed = (_tokens_to_convict(results, args.length) for results in cheat)
        honest = [result for results in real for result in results]
        return [*setting.labels(), *needed, _verdicts(cheat[-1]), _verdicts(honest)]

    header = "Policy", "`draw`", "Sampling", "Pin", "5 entries", "20", "The engine"
    print_table(
        (*header, "135M, by the engine", "360M, by all three"), map(row, settings)
    )


if __name__ == "__main__":
    main()
