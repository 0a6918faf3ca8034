# SPDX-License-Identifier: Apache-2.0
"""Watches honest engines through the gateway, and counts the states that they get.

They run SmolLM2-135M-Instruct. Half of the requests set no temperature, and half 0.7.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.bare.record import NGRAM
from benchmarks.tables import print_table
from tests.support.auditor import Auditor
from tests.support.gateway import litellm_proxy
from tests.support.habits import chat
from tests.support.other_engines import serve_llama_cpp, serve_transformers
from tests.support.servers import API_KEY, GPU_RUNNER, NO_FLAG, Server, serve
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
    "litellm": _behind_litellm,
    "speculation": partial(
        serve, "--speculative-config", json.dumps(NGRAM), env=NO_FLAG | GPU_RUNNER
    ),
}


def _row(name: str, count: int, length: int, by_lists: bool) -> list[object]:
    with (
        ENGINES[name]() as server,
        serve() as validator,
        tempfile.TemporaryDirectory() as home,
    ):
        Path(home, "audit.toml").write_text(
            f'[providers.own]\nurl = "{server.url}/v1"\napi_key_env = "OWN_KEY"\n'
        )
        options = ["--config=audit.toml", "--sample-rate=1"]
        if by_lists:
            options += ["--reference", f"{validator.url}/v1", "--policy=default"]
        else:
            options += ["--validator", validator.url]
        keys = dict.fromkeys(("VLLM_API_KEY", "VLLM_AUDIT_REFERENCE_KEY"), API_KEY)
        keys["OWN_KEY"] = server.key
        with Auditor(Path(home), "serve", *options, env=keys) as auditor:
            prompts, states = questions(name, count), []
            send = partial(chat, auditor, "own", validator.model, max_tokens=length)
            for turn, start in enumerate(range(0, count, _AT_ONCE)):
                fields = {"temperature": 0.7} if turn % 2 else {}
                found = send(prompts[start : start + _AT_ONCE], **fields)
                states.append(found["state"])
    verdicts = " / ".join(str(found[v]) for v in ("honest", "inconclusive", "fraud"))
    seen = ", ".join(f"{n} `{state}`" for state, n in Counter(states).items())
    notes = " ".join([found["why"], *(f["detail"] for f in found["findings"])])
    tokens = f"{found['tokens_checked']:,}"
    return [name, verdicts, tokens, seen, f"`{states[-1]}`", notes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", choices=ENGINES)
    parser.add_argument("--answers", type=int, default=64)
    parser.add_argument("--longest", type=int, default=48)
    parser.add_argument("--lists", action="store_true", help="Judge by stock routes.")
    args = parser.parse_args()
    header = "Engine", "Honest / inconclusive / fraud", "Tokens", "States, every eighth"
    rows = (_row(name, args.answers, args.longest, args.lists) for name in args.engines)
    print_table((*header, "At the end", "Why, and findings"), rows)


if __name__ == "__main__":
    main()
