# SPDX-License-Identifier: Apache-2.0
"""`make gpu-check` says what it checked, and nothing more."""

import json
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tools.gpu_check import __main__ as command
from tools.gpu_check import deployments, probe, servers, validation
from tools.gpu_check.answers import not_honest
from tools.gpu_check.host import GIB, ROOT, Card, Host
from tools.gpu_check.isolation import Crashed, call_apart
from tools.gpu_check.outcomes import Outcome, skipped

H100 = Card(0, "H100", 80 * GIB, (9, 0))
STEP_THAT_DIES = """
import os, pathlib, subprocess

def run(path):
    server = subprocess.Popen(["sleep", "600"], close_fds=False)
    pathlib.Path(path).write_text(str(server.pid))
    os._exit(7)
"""


@pytest.fixture
def check(monkeypatch, capsys, tmp_path):
    """Runs the command on steps that end as given, and reads its table."""

    def run(endings, *args, cards=(H100,)):
        def call(function, *_, seconds):
            names = {f"tools.gpu_check.{f}": name for name, f in command.STEPS.items()}
            if function not in names:
                return cards
            ending = endings.get(names[function], Outcome())
            if isinstance(ending, BaseException):
                raise ending
            return ending

        monkeypatch.setattr(command, "call_apart", call)
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        monkeypatch.setattr(sys, "argv", ["", "--logs", str(tmp_path), *args])
        status = command.main()
        lines = capsys.readouterr().out.splitlines()
        rows = [line[2:-2].split(" | ") for line in lines if line.startswith("|")][2:]
        assert [row[0] for row in rows] == list(command.STEPS)
        return status, {name: tuple(rest) for name, *rest in rows}

    return run


def results(table):
    return [result for result, _, _ in table.values()]


def test_a_failure_hides_no_other_step(check):
    status, table = check(
        {
            "kernel": Crashed("an illegal address"),
            "serving": Outcome(["fraud"], ["a note"], "90% of stock"),
            "tensor-parallel": skipped("one GPU"),
        }
    )
    assert status == 1
    assert table.pop("kernel") == ("FAILED", "", "an illegal address")
    assert table.pop("serving") == ("FAILED", "90% of stock", "fraud; a note")
    assert table.pop("tensor-parallel") == ("skipped", "", "one GPU")
    assert set(results(table)) == {"passed"}


def test_what_did_not_run_on_a_gpu_never_passes(check):
    status, table = check({}, cards=())
    assert (status, set(results(table))) == (1, {"skipped"})
    status, table = check({}, "--tiny", cards=())
    assert (status, set(results(table))) == (0, {"rehearsed"})
    status, table = check({}, "--steps", "tests")
    assert (status, results(table).count("passed")) == (0, 1)
    assert table["kernel"] == ("skipped", "", "not asked for")
    status, table = check({"older-draw": KeyboardInterrupt()})
    assert (status, table.pop("kernel")[0]) == (1, "passed")
    assert set(table.values()) == {("skipped", "", "interrupted")}


def test_a_step_that_raises_or_hangs_says_so():
    assert call_apart("math:sqrt", 4, seconds=600) == 2
    with pytest.raises(Crashed, match="^ValueError: "):
        call_apart("math:sqrt", -1, seconds=600)
    with pytest.raises(Crashed, match="did not end in 0.2 seconds"):
        call_apart("time:sleep", 600, seconds=0.2)


def test_a_step_that_dies_leaves_no_server(tmp_path, monkeypatch):
    (tmp_path / "dying.py").write_text(STEP_THAT_DIES)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Crashed, match="died with status 7"):
        call_apart("dying:run", tmp_path / "pid", seconds=300)
    with suppress(psutil.NoSuchProcess):
        server = psutil.Process(int((tmp_path / "pid").read_text()))
        deadline = time.monotonic() + 60
        while server.status() != psutil.STATUS_ZOMBIE:  # Not every init reaps.
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_only_honest_will_do():
    def result(verdict, reason=None):
        return json.dumps({"verdict": verdict, "reason": reason, "detail": ""})

    assert not not_honest([result("honest")], "it")
    mixed = [result("honest"), *[result("inconclusive", "validator_error")] * 2]
    assert not_honest(mixed, "it") == [
        "it calls 2 of 3 honest answers inconclusive (validator_error)"
    ]


def test_a_server_that_fell_back_to_eager_fails(monkeypatch):
    monkeypatch.setattr(servers, "ask_probe", lambda *_: [probe.ASYNC])
    wanted = deployments.Deployment((probe.COMPILED, probe.GRAPHS, probe.ASYNC))
    host, outcome = Host((H100,), False, (), ROOT), Outcome()
    deployments._check_features(host, wanted, None, outcome)
    assert outcome.problems == ["without torch.compile", "without CUDA graphs"]


def test_memory_that_was_not_full_fails():
    full, roomy = Outcome(), Outcome()
    validation._check_fullness(2 * GIB, H100.memory, full)
    validation._check_fullness(40 * GIB, H100.memory, roomy)
    assert not full.problems
    assert roomy.problems == ["memory was not full: 40.0 of 80 GiB left free"]
