# SPDX-License-Identifier: Apache-2.0
"""Watches honest engines through the gateway, and counts the states that they get.

All run SmolLM2-135M-Instruct. Half of the requests set no temperature, and half 0.7.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from benchmarks.bare.record import NGRAM
from benchmarks.tables import print_table
from tests.support.auditor import Auditor
from tests.support.gateway import litellm_proxy
from tests.support.habits import chat
from tests.support.other_engines import serve_llama_cpp, serve_transformers
from tests.support.servers import (
    API_KEY,
    GPU_RUNNER,
    NO_FLAG,
    SMALL_MODEL,
    Server,
    serve,
)
from tests.support.traffic import questions

_AT_ONCE = 8


@contextmanager
def _behind_litellm() -> Iterator[Server]:
    with (
        serve("--dtype", "bfloat16", env=NO_FLAG) as server,
        litellm_proxy("hosted_vllm", server) as proxy,
    ):
        yield proxy


ENGINES: dict[str, Callable[[], AbstractContextManager[Server]]] = {
    "llama.cpp": serve_llama_cpp,
    "transformers": serve_transformers,
    "speculation": lambda: serve(
        "--speculative-config", json.dumps(NGRAM), env=NO_FLAG | GPU_RUNNER
    ),
    "litellm": _behind_litellm,
}


def _row(name: str, validator: Server, count: int, length: int) -> list[object]:
    with ENGINES[name]() as server, tempfile.TemporaryDirectory() as folder:
        Path(folder, "audit.toml").write_text(
            f'[providers.own]\nurl = "{server.url}/v1"\napi_key_env = "OWN_KEY"\n'
        )
        options = (
            "--config",
            "audit.toml",
            "--validator",
            validator.url,
            "--sample-rate=1",
        )
        keys = {"VLLM_API_KEY": API_KEY, "OWN_KEY": server.key}
        with Auditor(Path(folder), "serve", *options, env=keys) as auditor:
            prompts, states = questions(name, count), []
            for turn, start in enumerate(range(0, count, _AT_ONCE)):
                fields = {
                    "max_tokens": length,
                    **({"temperature": 0.7} if turn % 2 else {}),
                }
                found = chat(
                    auditor,
                    "own",
                    SMALL_MODEL,
                    prompts[start : start + _AT_ONCE],
                    **fields,
                )
                states.append(found["state"])
    verdicts = " / ".join(str(found[v]) for v in ("honest", "inconclusive", "fraud"))
    seen = ", ".join(f"{n} `{state}`" for state, n in Counter(states).items())
    findings = " ".join([found["why"], *(f["detail"] for f in found["findings"])])
    return [
        name,
        verdicts,
        f"{found['tokens_checked']:,}",
        seen,
        f"`{states[-1]}`",
        findings,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", choices=ENGINES)
    parser.add_argument("--answers", type=int, default=64)
    parser.add_argument("--longest", type=int, default=48)
    parser.add_argument("--url", help="A validator that is running already.")
    args = parser.parse_args()
    header = (
        "Engine",
        "Honest / inconclusive / fraud",
        "Tokens",
        "States, at every eighth",
        "At the end",
    )
    with nullcontext(Server(args.url)) if args.url else serve() as validator:
        rows = (
            _row(name, validator, args.answers, args.longest) for name in args.engines
        )
        print_table((*header, "Why, and findings"), rows)


if __name__ == "__main__":
    main()
