# SPDX-License-Identifier: Apache-2.0
"""Validates saved honest answers of SmolLM2-135M-Instruct, and counts the verdicts."""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.tables import print_table
from tests.support.servers import Server, serve
from tests.support.traffic import Json


def _as_text(response: Json) -> Json:
    """What a provider gives that knows none of vLLM's fields."""
    (choice,) = response["choices"]
    kept = {name: choice[name] for name in ("message", "finish_reason")}
    return {"choices": [kept], "usage": response["usage"]}


def _rows(server: Server, args: argparse.Namespace) -> Iterator[list[object]]:
    groups = defaultdict(list)
    for path in args.files:
        for record in map(json.loads, path.read_text().splitlines()):
            groups[record["executor"]].append(record)
    options = {"draw": args.draw, "model": server.model}
    if args.pin:
        options["profile"] = server.send("GET", "/v1/validation/profile").json()[
            "sha256"
        ]
    for executor, records in groups.items():
        if args.text:
            records = [r for r in records if not r["request"].get("stream")]
        requests = [record["request"] for record in records]
        responses = [record["response"] for record in records]
        if args.text:
            responses = list(map(_as_text, responses))
        results = server.validate_all(requests, responses, **options)
        verdicts = Counter(result["verdict"] for result in results)
        reasons = Counter(result["reason"] for result in results if result["reason"])
        counts = (verdicts[name] for name in ("honest", "inconclusive", "fraud"))
        causes = ", ".join(f"{count} `{name}`" for name, count in reasons.most_common())
        yield [executor, f"`{args.draw}`", *counts, causes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="From `record`.")
    parser.add_argument("--draw", choices=("vllm", "any"), required=True)
    parser.add_argument("--policy", default="default")
    parser.add_argument("--pin", action="store_true")
    parser.add_argument("--text", action="store_true", help="Drop ids and logprobs.")
    parser.add_argument("--url", help="A validator that is running already.")
    args = parser.parse_args()
    header = "Executor", "`draw`", "Honest", "Inconclusive", "Fraud", "Reasons"
    if args.url:
        print_table(header, _rows(Server(args.url), args))
        return
    with serve(env={"VLLM_VALIDATION_POLICY": args.policy}) as server:
        print_table(header, _rows(server, args))


if __name__ == "__main__":
    main()
