# SPDX-License-Identifier: Apache-2.0
"""Honest answers from real engines, through a real validator's endpoint."""

import argparse
import json
import lzma
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cheats.honest import honest_requests
from benchmarks.cheats.report import print_honest
from tests.support.servers import SMALL_MODEL, Server, serve
from tests.support.traffic import Json
from vllm_verify.policies.built_in import BUILT_IN
from vllm_verify.result import PositionScores, ValidationResponse


def own_answers(server: Server, count: int, longest: int) -> Iterator[Json]:
    requests = honest_requests("served", count, longest)
    for request, response in zip(requests, server.chat_all(requests), strict=True):
        yield {"request": request, "response": response, "executor": "the same server"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument(
        "--saved",
        type=Path,
        help="A .jsonl.xz of {request, response, executor}. By default the server "
        "writes the answers itself.",
    )
    parser.add_argument("--answers", type=int, default=40)
    parser.add_argument("--longest", type=int, default=512)
    args = parser.parse_args()

    env = {"VLLM_VALIDATION_SELF_CHECK": "1"}
    with serve("--dtype", args.dtype, model=args.model, env=env) as server:
        if args.saved:
            with lzma.open(args.saved) as lines:
                records = list(map(json.loads, lines))
        else:
            records = list(own_answers(server, args.answers, args.longest))
        results = server.validate_all(
            [record["request"] for record in records],
            [record["response"] for record in records],
            per_position=True,
        )

    groups: dict[str, list[PositionScores]] = defaultdict(list)
    for record, result in zip(records, results, strict=True):
        report = ValidationResponse(**result).distance
        if not (
            report and report.counts and report.positions and result["text_checked"]
        ):
            raise SystemExit(f"An honest answer failed before Stage 2: {result}")
        groups[record["executor"]].append(report.positions)
    print(f"The server picked `{results[0]['distance']['policy']}`.\n")
    print_honest(
        (name, policy, answers)
        for policy in BUILT_IN.values()
        for name, answers in groups.items()
    )


if __name__ == "__main__":
    main()
