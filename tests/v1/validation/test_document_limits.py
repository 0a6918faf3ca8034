# SPDX-License-Identifier: Apache-2.0
"""What is too large is refused before it becomes objects; what is real fits."""

import json
import random
import tracemalloc

import pytest

from tests.support.documents import edited
from tests.v1.validation.fuzzing import FIXTURES
from tests.v1.validation.go_command import GoRefusal, go_verify, run_detsample
from tools.conformance.bodies import ARTIFACT, PLAIN
from vllm.validation.replay import validate_offline
from vllm_verify.wire import document
from vllm_verify.wire.document import (
    MAX_BODY_BYTES,
    MAX_CONTAINERS,
    MAX_DEPTH,
    MAX_POSITIONS,
    MAX_VALUES,
    BodyMeter,
    OverLimit,
    decode_document,
)

# unit -> (limit, a body with n of them)
SHAPES = {
    "levels of nesting": (MAX_DEPTH, lambda n: b"[" * n + b"]" * n),
    "arrays and objects": (MAX_CONTAINERS, lambda n: b"[" + b"{}," * (n - 2) + b"[]]"),
    "values": (MAX_VALUES, lambda n: b"[" + b"0," * (n - 1) + b"0]"),
}


@pytest.mark.parametrize("unit", SHAPES)
def test_one_over_a_limit_is_refused_in_little_memory(unit):
    limit, make = SHAPES[unit]
    body, message = make(limit + 1), f"The body is over the limit of {limit} {unit}."
    tracemalloc.start()
    try:
        with pytest.raises(OverLimit, match=message):
            decode_document(body)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20
    with pytest.raises(GoRefusal, match=message):
        go_verify(body)


@pytest.mark.parametrize("unit", SHAPES)
def test_a_limit_itself_is_allowed(unit):
    limit, make = SHAPES[unit]
    body = b"?" + make(limit)  # The parser then stops at once.
    for verify in decode_document, go_verify:
        with pytest.raises(ValueError, match="not valid JSON"):
            verify(body)


def test_too_many_bytes(tmp_path):
    message = f"over the limit of {MAX_BODY_BYTES} bytes"
    with pytest.raises(OverLimit, match=message):
        decode_document(bytes(MAX_BODY_BYTES + 1))
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(MAX_BODY_BYTES + 1)
    done = run_detsample("verify", file.name)
    assert done.returncode == 2
    assert message in done.stderr.decode()


def test_too_many_positions():
    def body(count):
        return edited(PLAIN, {f"{ARTIFACT}.positions": [0] * count})

    for verify in validate_offline, lambda b: go_verify(json.dumps(b).encode()):
        assert dict(verify(body(MAX_POSITIONS)))["reason"] == "malformed_evidence"
        with pytest.raises(ValueError, match=f"limit of {MAX_POSITIONS} positions"):
            verify(body(MAX_POSITIONS + 1))


def measure(value):
    """Depth, containers and values, as docs/reference/contract.md counts them."""
    if not isinstance(value, list | dict):
        return 0, 0, 0
    children = list(value.values() if isinstance(value, dict) else value)
    depths, containers, values = zip((0, 1, 0), *map(measure, children), strict=True)
    return 1 + max(depths), sum(containers), sum(values) + max(len(children), 1)


@pytest.mark.parametrize("block_bytes", [1, 7, 64, 200])
def test_text_inside_strings_is_never_counted(block_bytes, monkeypatch):
    rng = random.Random(block_bytes)

    def text():
        return "".join(rng.choices('\\\\\\""[]{},é\n', k=rng.choice([0, 1, 3, 70])))

    def tree(depth):
        children = [tree(depth - 1) for _ in range(rng.randrange(3) if depth else 0)]
        return rng.choice([[text(), *children], {text(): child for child in children}])

    def meter_in_parts(body):
        meter, start = BodyMeter(), 0
        while start < len(body):
            meter.add(body[start : (start := start + rng.choice([0, 1, 2, 90]))])

    monkeypatch.setattr(document, "_BLOCK_BYTES", block_bytes)
    for _ in range(5 if block_bytes == 1 else 25):
        value = tree(3)
        body = json.dumps(value).encode()
        limits = "MAX_DEPTH", "MAX_CONTAINERS", "MAX_VALUES"
        for name, count in zip(limits, measure(value), strict=True):
            monkeypatch.setattr(document, name, count)
        assert decode_document(body) == value
        meter_in_parts(body)
        name = rng.choice(limits)
        monkeypatch.setattr(document, name, getattr(document, name) - 1)
        for check in decode_document, meter_in_parts:
            with pytest.raises(OverLimit):
                check(body)


def test_the_limits_leave_room_for_128k_tokens_streamed_one_by_one():
    (path,) = (path for path in FIXTURES if "stream" in path.name)
    chunk = json.loads(path.read_text())["response"][-1]  # It has `usage` too.
    (choice,) = chunk["choices"]
    logprobs = {str(200_000 + i): "-12.345678" for i in range(65)}
    choice["artifact"] = {"positions": [{"token": "200000", "logprobs": logprobs}]}
    choice["delta"]["tool_calls"] = [{"index": 0, "function": {"arguments": "x" * 20}}]
    _, containers, values = measure(chunk)
    tokens = 128 * 1024
    assert tokens * len(json.dumps(chunk)) < 0.9 * MAX_BODY_BYTES
    assert tokens * containers < 0.9 * MAX_CONTAINERS
    assert tokens * values < 0.9 * MAX_VALUES
    assert tokens < 0.9 * MAX_POSITIONS
