# SPDX-License-Identifier: Apache-2.0
"""Runs agents through the gateway, and counts the verdicts.

One stock server runs SmolLM2-360M-Instruct, as the honest provider and the reference.
Another sells SmolLM2-135M-Instruct under that name, and is the suspect.
"""

import argparse
import json
import sqlite3
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

import anthropic
import openai

from benchmarks.tables import print_table
from benchmarks.traffic.text_only import text_only
from tests.support import agents
from tests.support.auditor import Auditor, eventually
from tests.support.servers import API_KEY, LARGER_MODEL, NO_FLAG, SMALL_MODEL, serve
from tests.support.traffic import Json
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.answers.transcript import Transcript

_STOCK = (
    *("--served-model-name", LARGER_MODEL),
    *("--chat-template", str(agents.QWEN3_TEMPLATE)),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
)
_MODELS = {"360M": LARGER_MODEL, "135M": SMALL_MODEL}
_PATHS = "openai-ids", "openai-text", "anthropic"
_MAX_TOKENS = 80
_PATIENCE_SECONDS = 7200


def _send(auditor: Auditor, name: str, count: int, seed: int) -> int:
    """It returns the number of answers."""
    url = f"{auditor.url}/{name}"
    options: Json = {"api_key": "unused", "max_retries": 0}
    options["timeout"] = _PATIENCE_SECONDS

    def run(task: tuple[str, float, bool]) -> int:
        text, temperature, stream = task
        fields = {"model": LARGER_MODEL, "max_tokens": _MAX_TOKENS}
        fields["temperature"] = temperature
        if name.endswith("anthropic"):
            own = anthropic.Anthropic(base_url=url, **options)
            return len(agents.anthropic_loop(own, text, stream, **fields))
        client = openai.OpenAI(base_url=f"{url}/v1", **options)
        return len(agents.openai_loop(client, text, stream, **fields))

    with ThreadPoolExecutor(16) as pool:
        return sum(pool.map(run, islice(agents.tasks(seed), count)))


def _records(folder: Path) -> Iterator[dict]:
    with closing(sqlite3.connect(folder / "vllm-audit.db")) as db:
        for packed, result in db.execute("SELECT sample, result FROM contents"):
            sample = AuditedAnswer.unpack(packed)
            replies = Transcript.of(sample).replies
            calls = any(part.kind == "call" for parts in replies for part in parts)
            own = {"executor": sample.provider, "has_calls": calls}
            yield sample.body() | own | {"result": json.loads(zlib.decompress(result))}


def _counts(records: list[dict]) -> str:
    verdicts = Counter(record["result"]["verdict"] for record in records)
    return " / ".join(str(verdicts[v]) for v in ("honest", "inconclusive", "fraud"))


def _row(provider: dict, records: list[dict]) -> list[object]:
    own = [record for record in records if record["executor"] == provider["name"]]
    return [
        provider["name"],
        _counts(own),
        _counts([record for record in own if record["has_calls"]]),
        provider["reasons"],
        provider["state"],
        json.dumps(provider["resembles"]),
    ]


def _run(args: argparse.Namespace, stack: ExitStack) -> None:
    urls = args.servers or [
        stack.enter_context(serve(*_STOCK, model=model, env=NO_FLAG)).url
        for model in _MODELS.values()
    ]
    folder = args.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
    providers: dict[str, str] = {}
    for size, url in zip(_MODELS, urls, strict=True):
        own = url, stack.enter_context(text_only(url)), url
        providers |= {f"{size}-{p}": u for p, u in zip(_PATHS, own, strict=True)}
    providers = {name: providers[name] for name in args.only or providers}
    (folder / "audit.toml").write_text(
        "".join(
            f'[providers.{name}]\nurl = "{url}/v1"\napi_key_env = "KEY"\n'
            for name, url in providers.items()
        )
    )
    options = (
        *("serve", "--config", "audit.toml", "--sample-rate", "1"),
        *("--reference", f"{urls[0]}/v1", "--suspect", f"135M={urls[1]}/v1"),
        *("--suspect-key-env", "KEY", "--policy", args.policy),
    )
    keys = dict.fromkeys(("KEY", "VLLM_AUDIT_REFERENCE_KEY"), API_KEY)
    auditor = stack.enter_context(Auditor(folder, *options, env=keys))
    for name in providers:
        if not auditor.provider(name)["answers"]:
            seed = args.seed + _PATHS.index(name.partition("-")[2])
            _send(auditor, name, args.tasks, seed)
    eventually(
        lambda: not any(auditor.provider(name)["pending"] for name in providers),
        _PATIENCE_SECONDS,
    )
    records = list(_records(folder))
    print_table(
        ["Provider", "All", "With calls", "Reasons", "State", "Resembles"],
        [_row(auditor.provider(name), records) for name in providers],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=10, help="For each provider")
    parser.add_argument("--only", nargs="+", help="Providers, such as 135M-anthropic")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--policy", default="default")
    parser.add_argument("--servers", nargs=2, help="The two, if they already run")
    parser.add_argument(
        "--folder", type=Path, help="Keeps the database, to go on later"
    )
    with ExitStack() as stack:
        _run(parser.parse_args(), stack)
