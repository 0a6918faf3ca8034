# SPDX-License-Identifier: Apache-2.0
"""A stand-in for a Gonka validator, with `vllm-audit tap` before its ML node."""

import json
import signal
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import requests

from tests.support import gonka_node as node
from tests.support.answers import ask
from tests.support.auditor import COMMAND, eventually
from tests.support.servers import CHAT, Server
from vllm_audit import __version__
from vllm_audit.commands import main
from vllm_audit.commands import tap as tap_command


@contextmanager
def tapping(url, *options):
    command = *COMMAND, "tap", "--node", url, "--port", "0", "--json", "--quiet"
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE) as process:
        try:
            yield process, json.loads(process.stdout.readline())["url"]
        finally:
            process.terminate()
            process.stdout.read()


def summary(url, count):
    """Once it has counted so many records."""

    def when_done():
        found = requests.get(f"{url}/vllm-audit/summary", timeout=60).json()
        done = sum(found[n] for n in ("honest", "fraud", "inconclusive", "errors"))
        return done >= count and {each["executor"]: each for each in found["executors"]}

    return eventually(when_done)


def judges(process):
    children = psutil.Process(process.pid).children()
    return [p for p in children if "spawn_main" in " ".join(p.cmdline())]


def test_a_node_validates_through_it_while_its_judge_is_killed(
    front_ends, monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("VLLM_GONKA_WIRE", "1")
    engine, output = front_ends("--disable-uvicorn-access-log"), tmp_path / "day.jsonl"

    def validate(url, executor, seed, stream=False):
        request = ask(f"Job {seed}", inference_id=None, seed=seed, temperature=1)
        request = node.as_sent(request | {"max_tokens": 48}, "processed_logprobs")
        own = request | {"seed": seed + 1000 * (executor == "forger")}
        positions = node.positions_of(node.execute(engine, own))
        replay = node.enforcing(request, positions) | {"stream": stream}
        reply = Server(url).post(CHAT, replay, headers={"X-Executor": executor})
        assert reply.ok and reply.text.count('"top_logprobs"') == len(positions)
        if not stream:
            assert node.positions_of(reply.json()) == node.positions_of(
                engine.post(CHAT, replay).json()
            )

    options = "--sampler", "v2", "--output", str(output)
    with tapping(engine.url, *options) as (process, url):
        assert Server(url).model == engine.model
        Server(url).chat(ask("enforced_tokens", inference_id=None, max_tokens=1))
        validate(url, "honest", 1, stream=True)
        assert summary(url, 1)["honest"]["honest"] == 1

        (judge,) = judges(process)
        judge.suspend()
        for seed in 2, 3, 4:
            validate(url, "forger", seed)
        judge.kill()
        validate(url, "honest", 5)
        wrong = node.enforcing(ask(seed=6), [{"token": "999999", "top_logprobs": []}])
        refused = Server(url).post(CHAT, wrong, headers={"X-Executor": "honest"})
        assert refused.status_code == 400 and "outside the vocabulary" in refused.text

        found = summary(url, 6)
        assert found["forger"]["state"] == "fraud"
        assert [found["honest"][n] for n in ("honest", "fraud", "errors")] == [2, 0, 1]
        process.send_signal(signal.SIGINT)
        last = json.loads(process.stdout.read().splitlines()[-1])
        assert process.wait() == 1 and last["executors"] == list(found.values())

    assert output.stat().st_mode & 0o077 == 0
    assert main(["check", str(output), "--sampler", "v2", "--json"]) == 1
    again = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert again["executors"] == last["executors"]


class Echo(BaseHTTPRequestHandler):
    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        seen = {"path": self.path, "headers": dict(self.headers), "body": body.hex()}
        self.send_response(418)
        self.send_header("Set-Cookie", "a=b; Path=/x")
        self.send_header("Access-Control-Allow-Origin", "*")
        self.end_headers()
        self.wfile.write(json.dumps(seen).encode())


def test_any_other_request_passes_unchanged():
    def sent_to(url):
        headers = {"Authorization": "Bearer k", "Accept-Encoding": "identity"}
        reply = requests.put(
            f"{url}/api/a%2Fb?x=1&y=%20", b"\xff{", headers=headers, timeout=60
        )
        seen = reply.json()
        for name in "Host", "Connection":
            seen["headers"].pop(name, None)
        own = {"Date", "Transfer-Encoding", "Content-Type"}
        kept = {name: v for name, v in reply.headers.items() if name not in own}
        return reply.status_code, kept, seen

    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as echo:
        threading.Thread(target=echo.serve_forever, daemon=True).start()
        direct = f"http://127.0.0.1:{echo.server_port}"
        with tapping(f"{direct}/v1") as (_, url):
            assert sent_to(url) == sent_to(direct)
            echo.shutdown()
            echo.server_close()
            assert requests.get(url, timeout=60).status_code == 502


def test_a_backlog_that_is_full_refuses_at_once(monkeypatch):
    monkeypatch.setattr(tap_command, "_MOST_WAITING_BYTES", 10)
    go, done = threading.Event(), []
    backlog = tap_command.Backlog(lambda items: go.wait() and done.extend(items))
    assert [backlog.offer(item, 6) for item in "abc"] == [True, True, False]
    go.set()
    eventually(lambda: len(done) == 2)
    assert backlog.offer("d", 6)


def test_a_line_that_was_cut_short_spoils_no_other(tmp_path):
    (path := tmp_path / "day.jsonl").write_bytes(b'{"a": 1}\n{"b"')
    with path.open("a+b", buffering=0) as file:
        tap_command._append(file, iter([b'{"c": 3}\n']))
    assert path.read_bytes().splitlines() == [b'{"a": 1}', b'{"b"', b'{"c": 3}']


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"vllm-audit {__version__}\n"
