# SPDX-License-Identifier: Apache-2.0
"""However `vllm validate check` is stopped, what it has found is not lost."""

import json
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout

import pytest

from tests.support.saved_answers import (
    Reply,
    made_up_record,
    made_up_result,
    stand_in_server,
)
from tests.v1.validation.cli_runner import check, json_lines, save, tampered
from vllm.entrypoints.cli.validate import main
from vllm.validation import replay
from vllm_verify.cli import interrupts
from vllm_verify.cli.check import report, tally

HONEST = [made_up_record(f"id-{index}") for index in range(40)]
FRAUD = tampered()


@pytest.fixture
def page(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("the old report")
    return path


@pytest.fixture(autouse=True)
def ctrl_c_is_not_ignored():
    """It is when the tests run as a shell's background job."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def before_call(monkeypatch, owner, name, call, action):
    original, calls = getattr(owner, name), iter(range(1, 1000))

    def wrapper(*args):
        if next(calls) == call:
            action()
        return original(*args)

    monkeypatch.setattr(owner, name, wrapper)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_real_command_on_a_quiet_pipe(page, number):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "validate", "check"]
    with (
        stand_in_server(lambda body, _: Reply(made_up_result(body, 40))) as url,
        subprocess.Popen(
            [*command, "--json", "--report", page, "-"]
            + ["--url", url] * (number == signal.SIGTERM),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        print(json_lines(FRAUD), end="", file=process.stdin, flush=True)
        process.stdout.readline()
        process.send_signal(number)
        summary = json.loads(process.stdout.read())
        assert process.wait() == summary["exit_status"] == 128 + number
    assert summary["stopped"]
    assert summary["executors"][0]["state"] == "fraud"
    assert "it was interrupted" in page.read_text()


@pytest.mark.parametrize(
    ("owner", "name", "counted"),
    [
        (replay, "validate_offline", 1),
        (tally.Tally, "add", 2),
        (report.Report, "add", 2),
    ],
)
def test_a_record_is_counted_everywhere_or_nowhere(
    tmp_path, monkeypatch, page, owner, name, counted
):
    before_call(monkeypatch, owner, name, 2, ctrl_c)
    run = check(save(tmp_path, *HONEST[:3]), "--report", page)
    assert run.status == 130
    assert len(run.verdicts) == run.summary["honest"] == counted
    assert page.read_text().count("<details") == counted


@pytest.mark.parametrize("is_echo", [True, False])
def test_second_signal_ends_the_run_at_once_unless_it_is_an_echo(
    tmp_path, monkeypatch, page, is_echo
):
    monkeypatch.setattr(interrupts, "_ECHO_SECONDS", 1000 * is_echo)
    before_call(monkeypatch, replay, "validate_offline", 2, ctrl_c)
    before_call(monkeypatch, os, "fsync", 1, ctrl_c)
    run = check(save(tmp_path, *HONEST[:3]), "--report", page)
    assert (run.status, run.summary["object"] == "summary") == (130, is_echo)
    assert (page.read_text() == "the old report") != is_echo
    assert len(list(tmp_path.iterdir())) == 2


def test_runs_outside_the_main_thread(tmp_path):
    with ThreadPoolExecutor() as threads:
        assert threads.submit(check, save(tmp_path, FRAUD)).result().status == 1


def test_crash_keeps_what_was_found(tmp_path, monkeypatch, page):
    before_call(monkeypatch, replay, "validate_offline", 2, lambda: 1 / 0)
    run = check(save(tmp_path, FRAUD, HONEST[0]), "--report", page)
    assert (run.status, run.summary["exit_status"], run.summary["fraud"]) == (70, 70, 1)
    assert "it crashed" in page.read_text()


@pytest.mark.parametrize("honest", [1, 40], ids=["at-the-end", "in-the-middle"])
@pytest.mark.parametrize(("last", "status"), [(FRAUD, 1), (HONEST[0], 2)])
def test_full_disk_costs_only_the_new_report(tmp_path, page, honest, last, status):
    path = save(tmp_path, *HONEST[:honest], last)
    with files_limited_to(4000):
        run = check(path, "--report", page)
    assert run.status == run.summary["exit_status"] == status
    assert len(run.verdicts) == honest + 1
    assert "The report was not written" in run.err
    assert page.read_text() == "the old report"
    assert set(tmp_path.iterdir()) == {page, path}


def test_full_disk_under_the_output_sends_the_summary_to_stderr(tmp_path, capsys):
    path = save(tmp_path, FRAUD, *HONEST)
    with (
        (tmp_path / "out").open("w") as out,
        redirect_stdout(out),
        files_limited_to(1000),
    ):
        assert main(["check", str(path), "--stages", "replay"]) == 1
    assert "1 fraud, 0 inconclusive." in capsys.readouterr().err


def test_closed_output_still_gets_a_report(tmp_path, page):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as out, redirect_stdout(out):
        assert main(["check", str(save(tmp_path, FRAUD)), "--report", str(page)]) == 141
    assert "replay_mismatch" in page.read_text()


def test_new_report_keeps_the_old_ones_link_and_privacy(tmp_path, page):
    page.chmod(0o600)
    link = tmp_path / "latest.html"
    link.symlink_to(page)
    assert check(save(tmp_path, FRAUD), "--report", link).status == 1
    assert link.is_symlink()
    assert "replay_mismatch" in page.read_text()
    assert page.stat().st_mode & 0o777 == 0o600
