# SPDX-License-Identifier: Apache-2.0
"""The buyer's guide, as it is written, from a new venv. Only the addresses change."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.audit.bundles import files_of
from tests.support.auditor import eventually
from tests.support.front_ends import MODEL_NAME
from tests.support.hosted import KEY, hosting
from tools.fork.project import OWN_PACKAGES, ROOT

pytestmark = pytest.mark.slow


def test_from_nothing_to_a_bundle(tiny_server, tmp_path):
    for package in OWN_PACKAGES:
        (tmp_path / package.name).symlink_to(package)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = os.environ | {"MODEL": MODEL_NAME}
    env |= dict.fromkeys(("ACME_KEY", "BACKUP_KEY", "VLLM_AUDIT_REFERENCE_KEY"), KEY)
    activate = ". audit-env/bin/activate\n"

    def run(block, start=activate):
        command = "bash", "-c", start + block
        return subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True
        )

    @contextmanager
    def serving(block):
        command = "bash", "-c", f"{activate}exec {block.strip()} --port {port}"
        with subprocess.Popen(
            command, cwd=tmp_path, env=env, stdout=subprocess.PIPE
        ) as own:
            try:
                assert any(line.startswith(b"The page") for line in own.stdout)
                yield
            finally:
                own.send_signal(signal.SIGINT)

    with (
        hosting(tiny_server, "whole") as acme,
        hosting(tiny_server, "whole") as backup,
        hosting(tiny_server, "whole") as trusted,
    ):
        text = (ROOT / "docs/guides/buyer.md").read_text().replace(":8400", f":{port}")
        for name, own in {"acme": acme, "backup": backup, "trusted": trusted}.items():
            text = text.replace(f"https://{name}.example/v1", own.url)
        blocks = re.findall(r"```(?:bash|toml)\n(.*?)```", text, re.S)
        install, compare, serve, ask, states, *acting = blocks
        config, serve_again, export, dismiss = acting

        def state():
            return json.loads(run(states).stdout)["providers"][0]["state"]

        assert "pip install ./vllm_audit" in install  # As a report prints it.
        assert (done := run(install, "set -e\n")).returncode == 0, done
        assert not list(tmp_path.glob("audit-env/lib/*/*/torch"))
        done = run(compare)
        assert done.returncode in (0, 3) and "suspect" not in done.stdout, done
        assert "backup" in (tmp_path / "report.html").read_text()

        (tmp_path / "vllm-audit.db").unlink()
        for own in acme, backup:
            own.requests.clear()
        acme.before = lambda own: own.update(allowed_token_ids=list(range(1000, 2000)))
        with serving(serve):
            assert state() == "unchecked" and "choices" in json.loads(run(ask).stdout)
            eventually(lambda: state() == "fraud", 600)

        (tmp_path / "audit.toml").write_text(config)
        with serving(serve_again):
            assert "choices" in json.loads(run(ask).stdout)
            assert len(acme.requests) == len(backup.requests) == 1
            done = run(export)
            shown = re.findall(r"```text\n(.*?)```", text, re.S)[-1]
            assert done.returncode == 1 and shown in done.stdout, done
            assert (
                b"Tell me a story" in files_of(tmp_path / "case.zip")["records.jsonl"]
            )
            assert run(dismiss).returncode == 0 and state() == "unchecked"
