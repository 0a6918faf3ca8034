# SPDX-License-Identifier: Apache-2.0
"""One recorded answer, repeated to 2,048 tokens and drawn again under many seeds.

The file has a line for each position, of `id:executor logprob:validator logprob`
entries, or `-` where both parties were all but certain.
"""

import argparse
from pathlib import Path

import torch

from benchmarks.cheats.report import print_honest
from tests.support.cheats.executors import Scene, as_drawn, make_jobs
from vllm_verify.policies.built_in import PRODUCTION

_LENGTH = 2048
_COLUMNS = 128
_UNLISTED = -30.0


def read_logits(path: Path) -> torch.Tensor:
    """[party, position, column] The columns keep the draw's order of the ids."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    logits = torch.full((2, len(lines), _COLUMNS), _UNLISTED)
    for row, line in enumerate(lines):
        entries = sorted(e.split(":") for e in line.split() if e != "-")
        for column, (_, *logprobs) in enumerate(entries or [["0", "0", "0"]]):
            logits[:, row, column] = torch.tensor(list(map(float, logprobs)))
    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--seeds", type=int, default=120)
    args = parser.parse_args()
    logits = read_logits(args.file)
    executor, validator = logits[:, torch.arange(_LENGTH) % logits.shape[1]]
    jobs = make_jobs("repeated", args.seeds, length=_LENGTH)
    answers = [as_drawn(Scene(job, executor, validator)).scores for job in jobs]
    print_honest([("the recorded answer, repeated", PRODUCTION, answers)])


if __name__ == "__main__":
    main()
