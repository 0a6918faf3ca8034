# SPDX-License-Identifier: Apache-2.0
"""The auditor between the openai client and the real engine."""

import gzip
import json
import re
import subprocess
import sys
import venv

import brotli
import openai
import pytest
from aiohttp import web

from tests.audit.asking import post
from tests.support.answers import ask
from tests.support.auditor import COMMAND, EVERY_ANSWER, Auditor
from tests.v1.validation.cli_runner import check, json_lines
from tools.fork.project import ROOT


def addresses(server):
    return "--provider", f"acme={server.url}/v1", "--validator", server.url


def run(server, folder, *args, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", server.key)
    return subprocess.run([*COMMAND, *args], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("draw", ["contract", "vllm"])
def test_every_route_is_audited_and_a_download_repeats_the_verdict(
    server, tmp_path, draw
):
    fixed = f'[providers.acme]\nurl = "{server.url}/v1"\ndraw = "vllm"'
    (tmp_path / "a.toml").write_text(fixed if draw == "vllm" else "")
    options = "serve", *addresses(server), *EVERY_ANSWER, "--config", "a.toml"
    with Auditor(tmp_path, *options, env={"VLLM_API_KEY": server.key}) as auditor:
        client = openai.OpenAI(base_url=f"{auditor.url}/acme/v1", api_key=server.key)
        model, messages = client.models.list().data[0].id, ask()["messages"]
        for stream in False, True:
            common = {"model": model, "stream": stream, "temperature": 0.5}
            for reply in (
                client.chat.completions.create(
                    messages=messages, max_tokens=6, n=2, **common
                ),
                client.completions.create(
                    prompt="Hi", echo=True, max_tokens=6, **common
                ),
                client.responses.create(input="Hi", max_output_tokens=6, **common),
            ):
                parts = list(reply) if stream else [reply]
                seen = "".join(part.model_dump_json(warnings=False) for part in parts)
                assert '"artifact' not in seen and '"token_ids":[' not in seen
        found = auditor.checked("acme", 6)
        assert (found["honest"], found["reasons"]) == (6, {})
        assert found["state"] in ("unchecked", "ok")

        listing = auditor.get("/answers?provider=acme&verdict=honest").text
        downloads = (
            auditor.get(f"{p}.json") for p in re.findall(r"/answers/\w+", listing)
        )
        (path := tmp_path / "all.json").write_text("".join(d.text for d in downloads))
    repeated = check(path, "--url", server.url, "--api-key", server.key)
    assert [(o["verdict"], o["draw"]) for o in repeated.objects[:-1]] == [
        ("honest", draw)
    ] * 6


def test_probe(tiny_server, tmp_path, monkeypatch):
    key = (
        f'[providers.acme]\nurl = "{tiny_server.url}/v1"\napi_key_env = "VLLM_API_KEY"'
    )
    (tmp_path / "a.toml").write_text(key)
    options = "probe", "--config=a.toml", "--budget=20", "--validator", tiny_server.url
    done = run(tiny_server, tmp_path, *options, monkeypatch=monkeypatch)
    assert done.returncode == 3 and "acme: unchecked" in done.stdout, done
    assert " 20 " in done.stdout.splitlines()[-1]


def test_a_probe_ends_ok_once_enough_has_fitted(stand_in, tmp_path):
    stand_in.verdict = {"evidence": -9}
    options = "probe", *addresses(stand_in), "--model", "m", "--budget", "20"
    done = subprocess.run(
        [*COMMAND, *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0 and "acme: ok" in done.stdout, done


def test_a_probe_stops_at_its_verdict(stand_in, tmp_path):
    stand_in.verdict = {"evidence": 1.5}
    options = "probe", *addresses(stand_in), "--model", "m"
    done = subprocess.run(
        [*COMMAND, *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1 and "acme: fraud" in done.stdout
    assert 4 < len(stand_in.requests) <= 16
    assert len({str(request["messages"]) for request in stand_in.requests}) > 4


def test_import(tiny_server, tmp_path, monkeypatch):
    requests = (
        ask("é"),
        ask(inference_id=None, return_token_ids=True),
        ask(inference_id="b"),
    )
    records = [{"request": r, "response": tiny_server.chat(r)} for r in requests]
    records[2]["response"]["choices"][0]["message"]["content"] = "Buy now."
    lines = json_lines(*records[:2]).replace("\n", "\r\n")
    (tmp_path / "acme.jsonl.gz").write_bytes(gzip.compress(lines.encode("utf-16")))
    (tmp_path / "more.json").write_text(
        json.dumps([*records, {"request": 1}], indent=1)
    )

    def importing(name):
        options = "import", name, "--provider", "acme", "--validator", tiny_server.url
        return run(tiny_server, tmp_path, *options, monkeypatch=monkeypatch)

    first, second = importing("acme.jsonl.gz"), importing("more.json")
    assert first.returncode == 3 and "2 honest" in first.stdout, first
    assert "1 queued, 2 known already, 1 unreadable" in second.stdout
    assert second.returncode == 1 and "text_mismatch" in second.stdout
    assert re.search(r"more.json:\d+: The record has no", second.stderr)


FIXTURES = ROOT / "tests/v1/validation/fixtures"
JUDGE_RECORDED_SCORES = """
import json, sys
from vllm_verify.evidence.betting import judge
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.policies.built_in import DEFAULT
from vllm_verify.result import ValidationResponse

ledger, states = Ledger(), []
for line in open(sys.argv[1] + "/scores.jsonl"):
    result = ValidationResponse(**json.loads(line))
    judgement = judge(result.distance.positions, DEFAULT)
    print(judgement.verdict)
    for _ in range(3):
        ledger.add_evidence(judgement.log10_evidence)
    states.append("fraud" if ledger.evidence_convicts else "honest")
print(*states)
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_alone_and_audits(source, stand_in, tmp_path):
    venv.create(home := tmp_path / "venv", symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", home / "bin/python"
    wanted = f"git+{ROOT.as_uri()}#subdirectory=vllm_audit"  # The last commit.
    if source == "wheel":
        subprocess.run(
            [*pip, "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT / "vllm_audit"],
            check=True,
        )
        (wanted,) = tmp_path.glob("vllm_audit-*-py3-none-any.whl")
    subprocess.run([*pip, "install", "-q", wanted], check=True)
    assert not [p for name in ("torch", "vllm") for p in home.glob(f"lib/*/*/{name}")]
    assert sum(path.lstat().st_size for path in home.rglob("*")) < 150e6

    answer = {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}
    record = {"request": {"messages": []}, "response": answer, "reference": answer}
    record |= {"signature": "00", "public_key": "00", "draw": "any"}
    (tmp_path / "signed.jsonl").write_text(json.dumps(record))
    for extra, options in {
        "tokenizer": ["work", "--reference", stand_in.url, "--tokenizer", "any"],
        "postgres": ["serve", "--db", "postgresql://127.0.0.1/none"],
        "signatures": ["check", "signed.jsonl"],
    }.items():
        command = home / "bin/vllm-audit", *options
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode in (2, 3)
        assert f'pip install "./vllm_audit[{extra}]"' in done.stdout + done.stderr

    judging = home / "bin/python", "-c", JUDGE_RECORDED_SCORES, FIXTURES
    assert (
        subprocess.check_output(judging, cwd=tmp_path).split()
        == [b"honest", b"fraud"] * 2
    )

    options = "serve", *addresses(stand_in), *EVERY_ANSWER
    with Auditor(tmp_path, *options, command=[home / "bin/vllm-audit"]) as auditor:
        post(auditor)
        assert auditor.checked("acme", 1)["honest"] == 1
        assert "checked to tell which model" in auditor.get("/").text

        async def compressed(_):
            headers = {"Content-Encoding": "br"}
            return web.Response(body=brotli.compress(b"{}"), headers=headers)

        stand_in.misbehaviour = compressed
        assert "vllm_audit[brotli]" in post(auditor).text


@pytest.mark.slow
def test_the_demo():
    demo = sys.executable, ROOT / "examples/demo_audit.py"
    done = subprocess.run(
        demo, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0 and "bargain: suspect" in done.stdout, done
