# SPDX-License-Identifier: Apache-2.0
"""Tokens for each target step, with SmolLM2-135M drafting for 360M.

Both models score the larger one's texts, and each rule of acceptance is applied to
those logits. That is far quicker than an engine on Triton's interpreter.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from benchmarks.cheats.recordings import Recordings, model
from benchmarks.tables import print_table
from tests.support.cheats.models import Job
from vllm.v1.deterministic.filters import as_drawn
from vllm_verify.samplers import V2, noises

_STOCK = "Stock rejection sampling, sampled drafts"


def acceptance(
    job: Job, target: torch.Tensor, draft: torch.Tensor
) -> dict[str, np.ndarray]:
    """For each rule, the chance that each position's draft is kept."""
    temperature, filtered = float(job.rule.temperature), as_drawn(target, job.rule)
    # Upstream's proposers apply the temperature, and no filter.
    p, q = filtered.softmax(1), (draft / temperature).softmax(1)
    seed, ids = job.request["seed"], np.indices(target.shape)[1]
    noise = torch.from_numpy(noises(V2, seed, len(job.prompt), ids, ids.shape[1])[0])
    pairs = zip(job.draw(target), job.draw(draft), strict=True)
    chances = {
        _STOCK: p.minimum(q).sum(1),
        "Stock rejection sampling, greedy drafts": p.gather(1, q.argmax(1, True))[:, 0],
        "`inference_id`": torch.tensor([a.token == b.token for a, b in pairs]),
        "`seed`": (filtered + noise).argmax(1)
        == (draft / temperature + noise).argmax(1),
    }
    return {name: values.double().numpy() for name, values in chances.items()}


def expected_steps(chances: np.ndarray, num_drafts: int) -> float:
    remaining = np.zeros(len(chances) + num_drafts + 1)
    for start in reversed(range(len(chances))):
        reached = np.cumprod([1, *chances[start : start + num_drafts]])
        ends_here = reached - np.append(reached[1:], 0)
        remaining[start] = 1 + ends_here @ remaining[start + 1 :][: len(reached)]
    return remaining[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("build/cheats"))
    texts = Recordings(parser.parse_args().cache).get("honest")
    by_rule = defaultdict(list)
    for text in (text for text in texts if not text.job.rule.greedy):
        models = model("bfloat16"), model("smaller model")
        target, draft = (each.score(text.job, text.tokens).logits for each in models)
        for name, chances in acceptance(text.job, target, draft).items():
            by_rule[name].append(chances)

    def tokens_a_step(name: str, num_drafts: int) -> float:
        steps = sum(expected_steps(chances, num_drafts) for chances in by_rule[name])
        return sum(map(len, by_rule[name])) / steps

    def cell(name: str, num_drafts: int) -> str:
        own = tokens_a_step(name, num_drafts)
        return f"{own:.2f} ({own / tokens_a_step(_STOCK, num_drafts):.0%})"

    sizes = 1, 3, 5
    rows = (
        [name, f"{np.concatenate(chances).mean():.3f}", *(cell(name, n) for n in sizes)]
        for name, chances in by_rule.items()
    )
    print_table(("Rule", "Acceptance", *(f"{n} drafted" for n in sizes)), rows)


if __name__ == "__main__":
    main()
