# SPDX-License-Identifier: Apache-2.0
"""Real answers of Gonka's engines. tests/verify/fixtures/README.md has their source."""

import json
import lzma
from itertools import permutations
from pathlib import Path

from tests.support.gonka_fleet import SAMPLING, completion

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/verify/fixtures/seeded.jsonl"
# All 25, for a checkout that has them beside it.
ALL = ROOT.parent / "shared/noise/seeded.jsonl.xz"


def read_answers(path):
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as lines:
        return list(map(json.loads, lines))


def real_pairs(answers):
    """Each answer with another GPU's as its reference. Both have one context up to
    their first different token, which counts too, as it would in a replay."""
    for executor, validator in permutations(answers, 2):
        if any(
            executor[name] != validator[name] for name in ("question", "prompt_tokens")
        ):
            continue
        sides = [], []
        both = zip(executor["positions"], validator["positions"], strict=False)
        for (token, theirs), (other, ours) in both:
            for side, listed in zip(sides, (theirs, ours), strict=True):
                side.append([token, listed])
            if token != other:
                break
        yield real_pair(executor, *sides)


def real_pair(answer, theirs, ours):
    """From the two parties' positions."""
    response, reference = (
        completion([_position(*each) for each in side], answer["prompt_tokens"])
        for side in (theirs, ours)
    )
    request = {
        "messages": [{"role": "user", "content": answer["question"]}],
        **{"seed": answer["seed"], "repetition_penalty": 1.2, **SAMPLING},
        "logprobs_mode": "processed_logprobs",
    }
    return {"request": request, "response": response, "reference": reference}


def ignoring_the_seed(answers, rng):
    """They were drawn from the seed 1, so to ask for another is to have it ignored.
    Each is its own replay."""
    while True:
        answer = answers[rng.integers(len(answers))]
        other = answer | {"seed": int(rng.integers(2, 2**31))}
        yield real_pair(other, answer["positions"], answer["positions"])


def _position(token, listed):
    top = [{"token": t, "logprob": value} for t, value in listed.items()]
    return {"token": token, "top_logprobs": top}
