# SPDX-License-Identifier: Apache-2.0
"""What `check` makes of saved answers with no artifact, at the default options."""

import json

import pytest

from tests.support.stand_ins import serving
from tests.support.toy_models import ToyEngine, toy_request
from tests.support.toy_servers import ToyProviders
from vllm_audit.commands import main


@pytest.fixture(scope="module")
def validator():
    with serving(ToyProviders({}).app()) as url:
        yield url


@pytest.fixture
def check(validator, tmp_path, capsys):
    def run(engine, count, *options, draw="vllm", **fields):
        requests = [toy_request(n, temperature=0) | fields for n in range(count)]
        records = (
            {"request": each, "response": engine.answer(each), "draw": draw}
            for each in requests
        )
        (path := tmp_path / "acme.jsonl").write_text(
            "\n".join(map(json.dumps, records))
        )
        status = main(["check", str(path), "--url", validator, "--json", *options])
        *results, summary = map(json.loads, capsys.readouterr().out.splitlines())
        return status, summary["executors"][0], results

    return run


@pytest.mark.parametrize(
    ("error", "count", "max_tokens", "status", "state"),
    [
        (0.02, 12, 64, 0, "ok"),
        (0.02, 2, 64, 3, "not_flagged"),
        (0.7, 12, 64, 3, "suspect"),
        (1.2, 4, 2, 3, "not_flagged"),
    ],
)
def test_it_exits_0_only_for_an_executor_that_is_ok(
    check, error, count, max_tokens, status, state
):
    found, executor, _ = check(ToyEngine(error), count, max_tokens=max_tokens)
    assert (found, executor["state"]) == (status, state)


def test_the_executors_evidence_agrees_with_that_of_its_answers(check):
    engine = ToyEngine(3, sampler=None)
    options = "--policy", "default"
    status, executor, results = check(engine, 2, *options, draw="any", temperature=0.3)
    most = max(result["distance"]["log10_evidence"] for result in results)
    assert most > 6 and executor["peak_log10_evidence"] > most - 1
    assert status and executor["state"] in ("suspect", "fraud")
