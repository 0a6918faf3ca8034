# SPDX-License-Identifier: Apache-2.0
"""A record is held to the limits as a whole, and a limit is never blamed on anyone."""

import gzip
import json

import pytest

from tests.v1.validation.cli_runner import check, sample, save, validate
from vllm.validation.wire import answer, artifact
from vllm_verify.wire import document, events

WHOLE, STREAM = sample("1.0.0"), sample("stream")


def as_events(chunks):
    return [f"data: {json.dumps(chunk)}\n\n" for chunk in chunks]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def assert_refused(run, unit):
    assert (run.status, run.verdicts[0][1]) == (2, "error")
    assert "over the limit of" in run.objects[0]["detail"]
    assert unit in run.objects[0]["detail"]
    assert run.summary["executors"] == []


def test_long_answer_with_stock_logprobs_names_the_limit(tmp_path):
    entry = b'{"top_logprobs":[' + b",".join([b'{"bytes":[]}'] * 7) + b"]}"
    logprobs = b'{"logprobs":[' + b",".join([entry] * 140_000) + b"],"
    response = tmp_path / "response.json"
    response.write_bytes(logprobs + json.dumps(WHOLE["response"]).encode()[1:])
    request = save(tmp_path, WHOLE["request"])
    assert_refused(check("--request", request, response), "arrays and objects")


@pytest.mark.parametrize("index", [0, -1])
@pytest.mark.parametrize(
    "store",
    [
        json.dumps,
        lambda chunks: "".join(as_events(chunks)),
        lambda chunks: "".join(as_events(chunks)).replace("\n\n", "\n"),
        lambda chunks: {"events": as_events(chunks)},
    ],
    ids=["json-text", "raw", "no-blank-lines", "events"],
)
def test_every_stored_form_meets_the_depth_limit_where_the_plain_one_does(
    tmp_path, store, index
):
    for depth, status in (125, 0), (126, 2), (200, 2):
        chunks = list(STREAM["response"])
        chunks[index] = {**chunks[index], "metrics": nested(depth)}
        for response in chunks, store(chunks):
            run = check(save(tmp_path, {**STREAM, "response": response}))
            assert run.status == status
            if status:
                assert_refused(run, "levels of nesting")


@pytest.mark.parametrize("half", WHOLE)
def test_a_half_that_is_saved_as_text_has_the_limits(tmp_path, monkeypatch, half):
    monkeypatch.setattr(document, "MAX_CONTAINERS", 1000)
    record = WHOLE | {half: json.dumps({**WHOLE[half], "metrics": [[]] * 1000})}
    assert_refused(check(save(tmp_path, record)), "arrays and objects")


def test_many_large_events_are_refused_before_they_are_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(answer, "decode_packed", pytest.fail)
    monkeypatch.setattr(document, "MAX_CONTAINERS", 120_000)
    response = tmp_path / "response.gz"
    response.write_bytes(gzip.compress(f"data: [{'[],' * 50_000}0]\n\n".encode() * 40))
    run = check("--request", save(tmp_path, STREAM["request"]), response)
    assert_refused(run, "arrays and objects")


def test_endless_lines_are_refused(tmp_path):
    response = "data: {}" + "\n" * events.MAX_EVENT_LINES
    assert_refused(check(save(tmp_path, {**STREAM, "response": response})), "lines")


@pytest.mark.parametrize("command", ["check", "explain"])
def test_too_many_positions_name_the_limit(tmp_path, monkeypatch, command):
    monkeypatch.setattr(artifact, "MAX_POSITIONS", 2)
    run = validate(command, save(tmp_path, WHOLE))
    assert run.status == 2
    assert "over the limit of 2 positions" in run.out + run.err
