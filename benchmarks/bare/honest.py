# SPDX-License-Identifier: Apache-2.0
"""Validates saved honest answers of SmolLM2-135M-Instruct, and counts the verdicts.

One server is the fork's validator, and with `--lists` a stock reference instead.
"""

import argparse
import asyncio
import json
import lzma
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from benchmarks.bare.narrowing import judge_by_lists
from benchmarks.tables import print_table
from tests.support.servers import Server, serve
from tests.support.traffic import Json


def _as_text(response: Json) -> Json:
    """What a provider gives that knows none of vLLM's fields."""
    (choice,) = response["choices"]
    kept = {name: choice[name] for name in ("message", "finish_reason")}
    return {"choices": [kept], "usage": response["usage"]}


def _groups(args: argparse.Namespace) -> dict[str, list[Json]]:
    groups = defaultdict(list)
    for path in args.files:
        with (lzma.open if path.suffix == ".xz" else open)(path) as lines:
            for record in map(json.loads, lines):
                if args.text and record["request"].get("stream"):
                    continue
                response = (_as_text if args.text else lambda r: r)(record["response"])
                body = {"request": record["request"], "response": response}
                groups[record["executor"]].append(body | {"draw": args.draw})
    return {
        name: own[:: args.every] for name, own in groups.items() if args.only in name
    }


def _rows(server: Server, args: argparse.Namespace) -> Iterator[list[object]]:
    options = {"draw": args.draw, "model": server.model}
    if args.pin:
        options["profile"] = server.send("GET", "/v1/validation/profile").json()[
            "sha256"
        ]
    for executor, bodies in _groups(args).items():
        if args.lists:
            found = asyncio.run(judge_by_lists(server, bodies, args.lists, args.policy))
        else:
            halves = (
                [body[name] for body in bodies] for name in ("request", "response")
            )
            found = {"the engine": server.validate_all(*halves, **options)}
        for reference, results in found.items():
            verdicts = Counter(result["verdict"] for result in results)
            reasons = Counter(
                result["reason"] for result in results if result["reason"]
            )
            counts = (verdicts[name] for name in ("honest", "inconclusive", "fraud"))
            causes = ", ".join(f"{n} `{name}`" for name, n in reasons.most_common())
            yield [executor, f"`{args.draw}`", reference, *counts, causes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="From `record`.")
    parser.add_argument("--draw", choices=("vllm", "any"), required=True)
    parser.add_argument("--policy", default="default")
    parser.add_argument("--pin", action="store_true")
    parser.add_argument("--text", action="store_true", help="Drop ids and logprobs.")
    parser.add_argument("--lists", type=int, nargs="+", help="Entries, at most 20.")
    parser.add_argument("--every", type=int, default=1, help="Take each Nth answer.")
    parser.add_argument("--only", default="", help="A part of the executors' names.")
    parser.add_argument("--url", help="A server that is running already.")
    args = parser.parse_args()
    header = "Executor", "`draw`", "Reference", "Honest", "Inconclusive", "Fraud"
    env = {"VLLM_VALIDATION_POLICY": args.policy}
    with nullcontext(Server(args.url)) if args.url else serve(env=env) as server:
        print_table((*header, "Reasons"), _rows(server, args))


if __name__ == "__main__":
    main()
