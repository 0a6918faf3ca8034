# SPDX-License-Identifier: Apache-2.0
"""A step's records, from the sampler's tensors to a request's outputs."""

import json
import random

import numpy as np
import pytest
import torch

from vllm._artifact_json import position_json
from vllm.outputs import CompletionOutput
from vllm.v1.deterministic.transport.collector import RecordCollector
from vllm.v1.deterministic.transport.records import RecordTensors
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.sample.ops.draw_layout import LISTING_WIDTH, TAIL_ID, UNUSED_ID
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

EDGES = [0, *(10**digits + step for digits in range(10) for step in (-1, 0, 1))]


def expected_json(token, entries):
    logprobs = {
        "tail" if token_id == TAIL_ID else str(token_id): f"{millionths / 1e6:.6f}"
        for token_id, millionths in entries
    }
    position = {"token": str(token), "logprobs": logprobs}
    return json.dumps(position, separators=(",", ":")).encode()


def test_positions_are_written_as_python_would():
    rng = random.Random(0)
    numbers = sorted({*EDGES, *(rng.randrange(10**n) for n in list(range(11)) * 20)})
    for count in list(range(LISTING_WIDTH + 1)) * 5:
        ids = rng.sample([*numbers, TAIL_ID], count)
        entries = [(i, rng.choice((-1, -1, 1)) * rng.choice(numbers)) for i in ids]
        token = rng.choice(numbers)
        listing = np.array(entries, dtype=np.int64)
        assert position_json(token, listing) == expected_json(token, entries)


def test_the_widest_numbers_fit():
    listing = np.full((LISTING_WIDTH, 2), -(2**63))
    written = json.loads(position_json(2**63 - 1, listing))
    assert list(written["logprobs"].values()) == ["-9223372036854.775808"]


@pytest.mark.parametrize(
    "listing",
    [
        np.zeros((LISTING_WIDTH + 1, 2), np.int64),
        np.zeros((4, 2), np.int32),
        np.zeros(3, np.int64),
        np.zeros((4, 4), np.int64)[:, :2],
    ],
)
def test_a_listing_of_another_shape_is_refused(listing):
    with pytest.raises(ValueError, match="int64|contiguous"):
        position_json(1, listing)


def test_a_step_crosses_processes_in_one_frame():
    listings = {"full": [(i, -i) for i in range(LISTING_WIDTH)], "one": [(7, 0)]}
    draws = torch.full((3, LISTING_WIDTH, 2), UNUSED_ID)
    for row, entries in enumerate(listings.values()):
        draws[row, : len(entries)] = torch.tensor(entries)
    records = RecordTensors([*listings, "failed"], draws).to_numpy()
    outputs = [
        EngineCoreOutput(req_id, [7], position=records.position(req_id, [7]))
        for req_id in ("full", "one", "failed", "plain")
    ]
    (frame,) = MsgpackEncoder().encode(EngineCoreOutputs(outputs=outputs))
    received = MsgpackDecoder(EngineCoreOutputs).decode([frame]).outputs
    expected = [expected_json(7, entries) for entries in listings.values()]
    assert [output.position for output in received] == [*expected, None, None]
    assert records.position("full", []) is None


def test_measurements_are_copied_out_of_their_message():
    message, collector = np.ones((2, 3), np.float32), RecordCollector(None)
    assert collector.add(message[:1])
    message[:] = 0
    output = CompletionOutput(0, "", [7], None, None, finish_reason="length")
    collector.attach(output, is_delta=False)
    assert output.measurements.tolist() == [[1, 1, 1]]
