# SPDX-License-Identifier: Apache-2.0
"""The real commands over a Gonka validator's stored pairs, with no model."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from examples.local_servers import running
from tests.support.gonka_fleet import Node, made_up_text
from vllm_audit.config.settings import Provider
from vllm_verify.scores.similarity import similarity_of
from vllm_verify.wire.logprobs import LogprobTable

AUDIT = sys.executable, "-m", "vllm_audit"
GUIDE = Path(__file__).parents[2] / "docs/reference/go.md"
GO_MAIN = """
func main() {
    var pair struct{ Request, Response, Reference json.RawMessage }
    json.NewDecoder(os.Stdin).Decode(&pair)
    verdict, err := Judge(os.Args[1], pair.Request, pair.Response, pair.Reference)
    fmt.Println(verdict, err)
}
"""


@pytest.fixture(scope="module")
def records():
    rng = np.random.default_rng(0)
    nodes = {"honest": Node(0.39), "forger": Node(0.39, follows_seed=False)}
    return [
        node.pair(made_up_text(rng, 400), rng) | {"executor": name}
        for name, node in [*nodes.items()] * 2
    ]


@pytest.fixture
def stored(records, tmp_path):
    other = records[0] | {"reference": records[1]["reference"]}
    path = tmp_path / "pairs.jsonl"
    path.write_text("".join(json.dumps(each) + "\n" for each in [*records, other]))
    return path


@pytest.fixture(scope="module")
def sidecar():
    with running([*AUDIT, "validator"], {}, "/health") as started:
        yield started.url


def audit(*args):
    return subprocess.run([*AUDIT, *map(str, args)], capture_output=True, text=True)


def test_check_sets_similarity_beside_the_evidence(stored, tmp_path):
    options = "check", stored, "--sampler", "v1-cuda", "--similarity"
    run = audit(*options, "--json", "--processes", 2)
    *answers, error, summary = map(json.loads, run.stdout.splitlines())
    assert run.returncode == 1
    assert [answer["verdict"] for answer in answers] == ["honest", "fraud"] * 2
    assert error["line"] == 5 and "not a replay of this answer" in error["detail"]
    forger, honest = summary["executors"]
    assert (forger["state"], honest["state"]) == ("fraud", "not_flagged")
    mean = fmean(answer["gonka_similarity"] for answer in answers[1::2])
    assert forger["mean_gonka_similarity"] == pytest.approx(mean)
    assert mean == pytest.approx(honest["mean_gonka_similarity"], abs=0.02)

    run = audit(*options, "--processes", 1, "--report", page := tmp_path / "day.html")
    assert re.search(r"mean similarity +peak log10 evidence", run.stdout)
    assert re.search(rf"forger .* {mean:.4f} +\+\d.* fraud", run.stdout)
    assert f"{mean:.4f}" in page.read_text()


def test_import_keeps_the_replay_and_the_promise(stored, sidecar, tmp_path):
    options = "--validator", sidecar, "--db", f"sqlite:///{tmp_path}/audit.db"
    run = audit("import", stored, "--sampler", "v1-cuda", *options)
    assert run.returncode == 1, run.stdout + run.stderr
    assert re.search(r"forger\W+fraud", run.stdout)
    assert not re.search(r"honest\W+fraud", run.stdout)


def test_similarity_of_uneven_lists():
    executor = LogprobTable.of([2, 1], [1, 2, 1], [-1.0, -2.0, -1.0])
    validator = LogprobTable.of([3, 1], [2, 3, 1, 2], [-2.0, -1.0, -3.0, -33.0])
    # Id 3 is taken to be at -3, and id 2 of the second position at 99.
    expected = 1 - ((0 + 1 / 4 + 1 / 4) / 3 + 1 / 2) / 2
    assert similarity_of(executor, validator) == pytest.approx(expected)


def test_a_providers_sampler_fixes_its_draw():
    assert Provider(url="http://127.0.0.1/v1", sampler="v2").draw == "vllm"
    for wrong in {"sampler": "v3"}, {"sampler": "v2", "draw": "any"}:
        with pytest.raises(ValueError, match="`sampler`"):
            Provider(url="http://127.0.0.1/v1", **wrong)


@pytest.mark.skipif(not shutil.which("go"), reason="needs Go")
def test_the_guides_go_calls_the_sidecar(records, sidecar, tmp_path):
    (code,) = re.findall(r"```go\n(var sidecar.*?)```", GUIDE.read_text(), re.DOTALL)
    imports = 'import ("bytes"; "encoding/json"; "fmt"; "net/http"; "os"; "time")'
    (tmp_path / "main.go").write_text(f"package main\n{imports}\n{code}{GO_MAIN}")
    subprocess.run(["go", "build", "-o", "judge", "main.go"], cwd=tmp_path, check=True)

    def verdict(record):
        command = tmp_path / "judge", sidecar
        return subprocess.check_output(command, input=json.dumps(record), text=True)

    assert list(map(verdict, records[:2])) == ["honest <nil>\n", "fraud <nil>\n"]
    assert "not a recorded replay" in verdict(records[0] | {"reference": 1})
