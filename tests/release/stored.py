# SPDX-License-Identifier: Apache-2.0
"""Opens the samples of release 6f20358 as a user would."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import requests

from tests.support.auditor import COMMAND, Auditor

SAMPLES = Path(__file__).parent / "samples/6f20358"


def audit(*args, cwd=SAMPLES):
    """The exit status of `vllm-audit`, and the objects that it prints."""
    done = subprocess.run([*COMMAND, *args], cwd=cwd, capture_output=True, text=True)
    assert done.returncode in (0, 1, 3), done.stdout + done.stderr
    lines = done.stdout.splitlines() if "--json" in args else ()
    return done.returncode, [json.loads(line) for line in lines]


def serve_a_copy(folder, *options):
    shutil.copy(SAMPLES / "audit.db", folder / "vllm-audit.db")
    return Auditor(folder, "serve", "--keep-honest-hours", "1e6", *options)


def browse(auditor, path):
    return requests.get(auditor.url + path, headers={"Accept": "text/html"}, timeout=60)


def listed(auditor, query=""):
    """The ids of the answers that the page lists."""
    reply = browse(auditor, f"/answers?{query}")
    assert reply.ok, query
    return set(re.findall(r"/answers/(\w+)", reply.text))


def read_lines(name):
    return [json.loads(line) for line in (SAMPLES / name).read_text().splitlines()]
