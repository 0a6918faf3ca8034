# SPDX-License-Identifier: Apache-2.0
"""Describes `vllm-audit` from the outside, so that its inside is free to change."""

import argparse
import json
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import requests
from prometheus_client.parser import text_string_to_metric_families

import vllm_audit
from tests.audit.asking import FRAUD, post
from tests.release.shapes import flags_of, shape
from tests.support.auditor import COMMAND, Auditor, eventually
from tests.support.stand_ins import standing_in
from vllm_audit.commands import main
from vllm_audit.config import load_config

EVERY_KEY = Path(__file__).parents[1] / "audit/fixtures/every-key.toml"
_SKIP_CAUSES = {
    *("client_left", "database_down", "no_fixed_input", "not_one_sampled_answer"),
    *("not_stored", "queue_full", "too_large", "unknown_model", "unreadable_request"),
    *("validator_failed", "validator_refused"),
}


def auditor_flags():
    parsing = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with parsing as parse_args, suppress(SystemExit):
        main([])
    return flags_of(parse_args.call_args.args[0])


def auditor_config():
    least = {"url": "http://127.0.0.1:8000"}
    endpoints = {"providers": {"acme": least}, "validators": [least]}
    return {
        "defaults": load_config(None, endpoints).model_dump(mode="json"),
        "every key": load_config(EVERY_KEY, {}).model_dump(mode="json"),
    }


def auditor_exits():
    request = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    record = json.dumps({"request": request, "response": {}})
    long = {"log10_evidence": -9, "positions": {"text": ["a"] * 100_000}}

    with standing_in() as stand_in:

        def run(verdict, text=record):
            stand_in.verdict = verdict
            command = *COMMAND, "import", "acme.json", "--validator", stand_in.url
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "acme.json").write_text(text)
                done = subprocess.run(command, cwd=folder, capture_output=True)
            return done.returncode

        return {
            "honest": run({"distance": long}),
            "fraud": run(FRAUD | {"reason": "replay_mismatch"}),
            "inconclusive": run({"verdict": "inconclusive"}),
            "a bad record": run({}, "{}"),
        }


def auditor_replies():
    """Of a gateway whose provider is honest, then offers less, and then cheats."""
    with standing_in() as stand_in, tempfile.TemporaryDirectory() as folder:
        options = (
            *("serve", "--provider", f"acme={stand_in.url}/v1", "--sample-rate", "1"),
            *("--validator", stand_in.url, "--webhook", f"{stand_in.url}/hook"),
        )
        held = f'[providers.acme]\nurl = "{stand_in.url}/v1"\ndraw = "contract"'
        Path(folder, "a.toml").write_text(held)
        options += "--config", "a.toml"
        with Auditor(Path(folder), *options, env={"VLLM_AUDIT_KEY": "key"}) as auditor:
            _make_history(auditor, stand_in)
            notice = eventually(
                lambda: next((n for n in stand_in.notices if n["state"] == "fraud"), 0)
            )
            answer = f"/answers/{notice['answer']}"
            paths = "/", "/answers?provider=acme&verdict=fraud", "/api/providers"
            paths += "/metrics", "/answers", "/answers/0", answer, f"{answer}.json"
            statuses = {
                path.replace(answer, "/answers/ID"): _status(auditor.get(path))
                for path in paths
            }
            return {
                "GET": statuses,
                "POST /NAME/v1/chat/completions": _status(post(auditor)),
                "an unknown provider": _status(post(auditor, name="other")),
                "without VLLM_AUDIT_KEY": _status(requests.get(auditor.url)),
                "providers": shape(auditor.get("/api/providers").json()),
                "download": sorted(auditor.get(f"{answer}.json").json()),
                "webhook": shape(notice),
                "metrics": _metrics(auditor.get("/metrics").text),
            }


def auditor_skip_causes():
    """Most take an outage to see, so this looks for their names in the source."""
    files = Path(vllm_audit.__file__).parent.rglob("*.py")
    quoted = {word for f in files for word in re.findall(r'"(\w+)"', f.read_text())}
    return sorted(_SKIP_CAUSES & quoted)


SECTIONS = (
    *(auditor_flags, auditor_config, auditor_exits),
    *(auditor_replies, auditor_skip_causes),
)


def _make_history(auditor, stand_in):
    post(auditor)
    stand_in.kind = "strict"
    post(auditor)
    auditor.checked("acme", 2)
    stand_in.kind, stand_in.verdict = "fork", FRAUD | {"reason": "replay_mismatch"}
    post(auditor)
    auditor.checked("acme", 3)
    for route, body in {
        "chat/completions": {"use_beam_search": True},
        "completions": [],
        "responses": {"previous_response_id": "one"},
    }.items():
        url = f"{auditor.url}/acme/v1/{route}"
        requests.post(url, json=body, headers=auditor.headers)
    eventually(lambda: len(auditor.provider("acme")["skipped"]) == 3, 30)


def _status(reply):
    return f"{reply.status_code} {reply.headers['Content-Type'].partition(';')[0]}"


def _metrics(text):
    """With the values of each label, which hold the names of states and verdicts."""
    return {
        family.name: {
            "type": family.type,
            "labels": {
                label: sorted({sample.labels[label] for sample in family.samples})
                for label in family.samples[0].labels
            },
        }
        for family in text_string_to_metric_families(text)
    }
