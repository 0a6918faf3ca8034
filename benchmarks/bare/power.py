# SPDX-License-Identifier: Apache-2.0
"""How soon `vllm` and `any` catch SmolLM2-135M that is sold as 360M.

It draws again along the held-out texts of `benchmarks.cheats`, and shares their cache.
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.cheats.recordings import Recordings
from benchmarks.tables import print_table
from tests.support.cheats.noise import RECORDED_NATS, with_noise
from tests.support.cheats.recording import Recording
from vllm.v1.deterministic.filters import FilterEdges
from vllm.v1.deterministic.measuring.bare import BareRows, measure_bare
from vllm.v1.sample.ops.stock_noise import noise_keys, stock_noise
from vllm_verify.evidence.bare import Reported, report_bare, score_bare
from vllm_verify.evidence.pool import Pool
from vllm_verify.policies.built_in import DEFAULT, PRODUCTION
from vllm_verify.policies.policy import NoisePolicy
from vllm_verify.result import DistanceReport
from vllm_verify.scores.measurements import BareMeasurements
from vllm_verify.scores.views import as_any_engine_may, as_asked
from vllm_verify.verdicts import Draw, Finding, Reason

_SEEDS_A_TEXT = 4
_NUM_POOLS = 200


@dataclass(frozen=True)
class Setting:
    policy: NoisePolicy
    nats: float
    draw: Draw
    is_pinned: bool
    length: int
    greedy: bool | None = None
    """None takes each text's own sampling."""

    def labels(self) -> list[object]:
        kind = {None: "all", True: "greedy", False: "sampled"}[self.greedy]
        pin = "yes" if self.is_pinned else "no"
        return [f"`{self.draw}`", kind, pin, f"`{self.policy.name}`", self.length]

    def reports(self, texts: Sequence[Recording]) -> Iterator[DistanceReport]:
        rng = np.random.default_rng(0)
        repeats = 1 if self.greedy and not self.nats else _SEEDS_A_TEXT
        for text in list(texts) * repeats:
            if self.greedy is not False or not text.job.rule.greedy:
                yield self._report(text, rng)

    def _report(self, text: Recording, rng: np.random.Generator) -> DistanceReport:
        job = text.job.but(temperature=0) if self.greedy else text.job
        logits = (
            text.logits[name][: self.length].float() for name in ("writer", "real")
        )
        theirs, ours = with_noise(next(logits), next(logits), self.nats, rng)
        keys = torch.from_numpy(noise_keys(int(rng.integers(2**53)), 1, self.length))
        logprobs, rule = theirs.log_softmax(1), job.rule
        if not rule.greedy:
            edge = FilterEdges(logprobs, rule).edge(float(rule.top_p or 1))
            logprobs = logprobs.where(logprobs >= edge, -torch.inf)
            logprobs += float(rule.temperature) * stock_noise(keys, theirs.shape[1])
        tokens = logprobs.argmax(1, keepdim=True)

        views = [as_asked(rule, self.draw)]
        if not self.is_pinned:
            views.append(as_any_engine_may(job.request))
        seen = _seen(text)[: self.length]
        rows = BareRows(tokens, tokens[:, :0], keys, seen)
        packed = measure_bare(ours, ours, views, rows).numpy()
        reported = Reported(packed[:, :0], seen.gather(1, tokens)[:, 0].numpy())
        measured = BareMeasurements.unpack(packed, len(views))
        scores = score_bare(measured, views, reported, self.policy)
        unexplained = Finding(Reason.DRAW_DIFFERS, "")
        return report_bare(scores, self.policy, True, None, unexplained)[0]


def _seen(text: Recording) -> torch.Tensor:
    assert text.ids is not None
    history, count = text.job.prompt + text.tokens, len(text.tokens)
    ids, places = np.unique(history, return_index=True)
    first = torch.full((int(max(text.ids.max(), ids.max())) + 1,), count)
    first[ids] = torch.from_numpy(places) - len(text.job.prompt)
    return first[text.ids] < torch.arange(count)[:, None]


def _verdicts(reports: Sequence[DistanceReport]) -> str:
    counts = Counter(str(report.verdict) for report in reports)
    return " / ".join(str(counts[name]) for name in ("honest", "inconclusive", "fraud"))


def _pooled_tokens(reports: Sequence[DistanceReport], length: int) -> str:
    """The median over random orders. No answer is used twice in one pool."""
    rng, needed = np.random.default_rng(0), []
    texts = np.array([r.log10_evidence for r in reports]).reshape(_SEEDS_A_TEXT, -1)
    for index in range(_NUM_POOLS):
        pool = Pool()
        for evidence in rng.permutation(texts[index % _SEEDS_A_TEXT]):
            if not pool.is_fraud:
                pool.add(evidence)
        needed.append(pool.answers * length if pool.is_fraud else np.inf)
    return f"{median(needed):,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("build/cheats"))
    recordings = Recordings(parser.parse_args().cache)
    honest, smaller = recordings.get("honest"), recordings.get("smaller model")
    fleets = (DEFAULT, 0.0, 64), (PRODUCTION, RECORDED_NATS, 256)
    settings = []
    for (policy, nats, length), pin in product(fleets, (True, False)):
        settings += [
            Setting(policy, nats, Draw.VLLM, pin, length),
            Setting(policy, nats, Draw.ANY, pin, max(length, 128), greedy=True),
            Setting(policy, nats, Draw.ANY, pin, 256, greedy=False),
        ]

    def row(setting: Setting) -> list[object]:
        real, cheat = (list(setting.reports(texts)) for texts in (honest, smaller))
        pooled = (
            _pooled_tokens(cheat, setting.length) if setting.greedy is False else ""
        )
        return [*setting.labels(), _verdicts(real), _verdicts(cheat), pooled]

    header = "`draw`", "Answers", "Pin", "Policy", "Tokens"
    print_table((*header, "360M", "135M", "Pooled tokens"), map(row, settings))


if __name__ == "__main__":
    main()
