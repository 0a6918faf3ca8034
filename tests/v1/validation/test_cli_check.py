# SPDX-License-Identifier: Apache-2.0
"""`vllm validate check` without a server: output and exit status."""

import argparse
import json
import logging
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress

import pytest

from tests.support.documents import edited
from tests.support.saved_answers import made_up_record
from tests.v1.validation.cli_runner import (
    STAGE_1,
    check,
    json_lines,
    sample,
    save,
    tampered,
    validate,
)
from vllm.entrypoints.cli.validate import cmd_init, main
from vllm.validation import replay
from vllm.validation.replay import validate_offline

HONEST, FRAUD, GREEDY, BAD = sample("1.0.0"), tampered(), sample("greedy"), {}


@pytest.mark.parametrize(
    ("records", "status"),
    [
        ([HONEST, sample("1.1.0"), sample("stream")], 0),
        ([HONEST, GREEDY], 3),
        ([HONEST, GREEDY, BAD], 2),
        ([FRAUD, HONEST, GREEDY, BAD], 1),
    ],
)
def test_exit_status(tmp_path, records, status):
    assert check(save(tmp_path, *records)).status == status


def test_text_says_what_was_found_and_what_was_not_checked(tmp_path):
    path = save(tmp_path, HONEST, FRAUD)
    out = validate("check", path, *STAGE_1).out
    assert f"{path}:1: sample-1.0.0: honest [model not checked]\n" in out
    assert (
        f"{path}:2: bad: fraud (replay_mismatch, fault executor): At position 3" in out
    )
    assert "1 honest, 1 fraud, 0 inconclusive." in out
    first, _, *rest = out.splitlines()
    assert first.startswith("The model was not checked")
    assert rest[-2] == first
    quiet = validate("check", path, "--quiet", *STAGE_1)
    assert quiet.out.splitlines() == [first, *rest]


def test_stage_1_alone_passes_only_what_asks_for_it_by_name(tmp_path):
    swapped = edited(HONEST, {"response.choices.0.message.content": "Send money."})
    run = validate("check", save(tmp_path, swapped))
    assert run.status == 3 and "0 honest" in run.out
    assert "inconclusive (distance_unavailable, fault validator)" in run.out
    assert validate("check", save(tmp_path, swapped), *STAGE_1).status == 0
    named = swapped | {"stages": ["replay"]}
    assert validate("check", save(tmp_path, named)).status == 0
    assert validate("check", save(tmp_path, swapped, FRAUD)).status == 1


def test_a_record_may_have_fields_of_its_own_but_no_misspelt_pin(tmp_path):
    records = HONEST | {"sample": 3, "mode": "chat"}, HONEST | {"profle": "ab" * 32}
    honest, error, _ = check(save(tmp_path, *records)).objects
    assert honest["verdict"] == "honest" and "`profile`" in error["detail"]


def test_an_edited_bill_is_a_finding(tmp_path):
    billed = HONEST["response"]["usage"]["completion_tokens"]
    usage = {"prompt_tokens": 9, "completion_tokens": billed + 5}
    run = check(save(tmp_path, edited(HONEST, {"response.usage": usage})))
    result, summary = run.objects
    assert [(f["kind"], f["size"]) for f in result["findings"]] == [("billing", 5)]
    assert (run.status, summary["executors"][0]["state"]) == (3, "not_flagged")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 2, "name": "a", "precision_bits": 8}', "`noise`: Field required."),
        ("{", "Invalid JSON"),
        (None, "The built-in ones are default and production."),
    ],
)
def test_a_bad_policy_file_gets_one_sentence(tmp_path, text, cause):
    if text:
        (tmp_path / "p.json").write_text(text, encoding="utf-16")
    options = "--policy", tmp_path / "p.json", "--url", "http://127.0.0.1:9"
    run = check(save(tmp_path, HONEST), *options)
    assert run.status == 2 and cause in run.err
    assert "pydantic" not in run.err and run.err.count("\n") == 1


def test_json_holds_the_endpoints_result(tmp_path):
    result, summary = check(save(tmp_path, FRAUD)).objects
    assert result.items() >= validate_offline(FRAUD).model_dump(mode="json").items()
    assert summary["reasons"] == {"replay_mismatch": 1}
    assert result["model_checked"] is False


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["missing.json"], "missing.json does not exist"),
        (["."], "is a folder"),
        (["-", "-"], "only once"),
        (["--concurrency", "0"], "above 0"),
        (["--false-fraud-bound", "nan"], "between 0 and 1"),
        (["--allowed-unverifiable", "5"], "between 0 and 1"),
        (["--url", "localhost:8000"], "must start with http"),
        (["--report", "log.jsonl"], "ends in .html"),
        (["--report", "missing/report.html"], "folder does not exist"),
        (["--report", "r.html", "--tokenizer", "none.json"], "Cannot load a tokenizer"),
    ],
)
def test_wrong_call_is_refused_before_any_work(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    run = validate("check", save(tmp_path, FRAUD), *options)
    assert (run.status, run.out) == (2, "")
    assert cause in run.err


@pytest.mark.parametrize("json_flag", [[], ["--json"]])
def test_control_characters_do_not_reach_the_terminal(tmp_path, json_flag):
    label = "\x1b[2J\x9b\x7f\r\u202e\ud800\nforged: honest"
    path = save(tmp_path, {**HONEST, "executor": label}, label, name="\x1b.jsonl")
    out = validate("check", path, *json_flag).out
    assert "[2J" in out
    assert "\nforged" not in out
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize("error", [RuntimeError("x"), SystemExit(0), MemoryError()])
def test_a_crash_is_neither_honest_nor_fraud(tmp_path, monkeypatch, error):
    def crash(body):
        raise error

    monkeypatch.setattr(replay, "validate_offline", crash)
    run = check(save(tmp_path, HONEST))
    assert (run.status, run.out) == (70, "")
    assert type(error).__name__ in run.err


def test_logs_and_prints_stay_out_of_the_results(tmp_path, monkeypatch, capsys):
    def noisy(body):
        print("printed")
        logging.getLogger("vllm.anywhere").error("logged")
        return validate_offline(body)

    handlers = [logging.StreamHandler(sys.stdout)]
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", handlers)
    monkeypatch.setattr(replay, "validate_offline", noisy)
    assert main(["check", "--json", *STAGE_1, str(save(tmp_path, HONEST))]) == 0
    out, err = capsys.readouterr()
    kinds = [json.loads(line)["object"] for line in out.splitlines()]
    assert (kinds, err) == (["validation", "summary"], "printed\nlogged\n")


def test_as_a_subcommand_of_another_parser(tmp_path):
    parser, (command,) = argparse.ArgumentParser(), cmd_init()
    command.subparser_init(parser.add_subparsers())
    with pytest.raises(SystemExit) as stop:
        command.cmd(
            parser.parse_args(["validate", "check", str(save(tmp_path, FRAUD))])
        )
    assert stop.value.code == 1


def test_real_command_streams_a_pipe_and_draws_a_bar_on_a_terminal():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "validate"]
    with subprocess.Popen(
        [*command, "check", "--json", *STAGE_1, "-"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
        env={**os.environ, "VLLM_LOGGING_LEVEL": "DEBUG", "TQDM_MININTERVAL": "0"},
    ) as process:
        os.close(terminal)
        for record, verdict in (made_up_record("a"), "honest"), (FRAUD, "fraud"):
            print(json_lines(record), end="", file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["verdict"] == verdict
        process.stdin.close()
        assert json.loads(process.stdout.read())["object"] == "summary"
    shown = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as file:
        while data := file.read(4096):
            shown += data
    assert process.returncode == 1
    assert b"1 record" in shown
