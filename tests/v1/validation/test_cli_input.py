# SPDX-License-Identifier: Apache-2.0
"""However records were saved, they get the same verdicts or a message with a cause."""

import gzip
import io
import json
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.properties import seeded
from tests.support.saved_answers import made_up_record
from tests.v1.validation.cli_runner import check, json_lines, sample, save, tampered
from tools.conformance.document_vectors import DOCUMENTS
from vllm.validation.replay import validate_offline
from vllm_verify.saved import splitting
from vllm_verify.saved.records import read_records
from vllm_verify.wire import document
from vllm_verify.wire.document import decode_document
from vllm_verify.wire.encoding import encode_body

AWKWARD = 'é 😀 \u2028 \x85 {"request": [\\ \\" ]}'
GOOD = made_up_record("good")
GOOD["response"]["choices"][0]["message"]["content"] = AWKWARD
RECORDS = [GOOD, tampered(), sample("1.1.0")]
LINES = json_lines(*RECORDS)
LINE = json_lines(GOOD)

FORMS = {
    "bom": LINES.encode("utf-8-sig"),
    "bom-on-each": b"".join(json_lines(r).encode("utf-8-sig") for r in RECORDS),
    "utf-16": LINES.encode("utf-16"),
    "utf-16-be-no-bom": LINES.encode("utf-16-be"),
    "utf-32": LINES.encode("utf-32"),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "blank-lines": ("\n \n" + LINES.replace("\n", "\n\t\n\n")).encode(),
    "no-line-ends": LINES.replace("\n", "").encode(),
    "gzip": gzip.compress(LINES.encode()),
    "gzip-of-utf-16": gzip.compress(LINES.encode("utf-16")),
    "gzip-members": b"".join(gzip.compress(json_lines(r).encode()) for r in RECORDS),
    "array": json.dumps(RECORDS).encode(),
    "indented-array": json.dumps(RECORDS, indent=2).encode(),
    "unindented-array": json.dumps(RECORDS, indent=0).encode(),
    "indented-each": "\n".join(json.dumps(r, indent=4) for r in RECORDS).encode(),
    "joined-by-a-shell": "".join(
        f'{{"request":\n{json_lines(r["request"])},"response":\n'
        f"{json_lines(r['response'])}}}\n"
        for r in RECORDS
    ).encode(),
    "numbers": LINES.replace(
        '"temperature": 0.7', '"temperature": 6.9999999999999996E-1'
    )
    .replace('"seed": 7', '"seed": 7.0')
    .replace('"top_k": 5', '"top_k": 5e0')
    .encode(),
    "halves-as-text": json_lines(
        *({half: json.dumps(value) for half, value in r.items()} for r in RECORDS)
    ).encode(),
}


def check_bytes(tmp_path, data, *options):
    (tmp_path / "input").write_bytes(data)
    return check(tmp_path / "input", *options)


def results(run):
    return [(o["verdict"], o["reason"], o["digest"]) for o in run.objects[:-1]]


@pytest.mark.parametrize("form", FORMS)
def test_form_changes_nothing(tmp_path, form):
    clean = results(check(save(tmp_path, *RECORDS)))
    assert [verdict for verdict, *_ in clean] == ["honest", "fraud", "honest"]
    assert results(check_bytes(tmp_path, FORMS[form])) == clean


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_pipe_is_read_as_a_file_is(monkeypatch, encode, encoding):
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(encode(json_lines(made_up_record("a", length=1)).encode(encoding)))
    with open(reader) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert check("-").verdicts == [(1, "honest")]


STREAM = sample("stream")
EVENTS = [f"data: {json.dumps(chunk)}" for chunk in STREAM["response"]]
DONE = [*EVENTS, "data: [DONE]"]
RAW = "\n\n".join(DONE) + "\n\n"


@pytest.mark.parametrize(
    "response",
    [
        RAW,
        RAW.replace("\n", "\r\n"),
        "\n".join(DONE),
        ": keep-alive\n\nevent: message\n" + RAW.replace("data: ", "data:"),
        RAW.replace(', "choices"', ',\ndata: "choices"'),
        {"events": DONE},
        {"events": [f"{event}\n\n" for event in EVENTS]},
        {"events": [line for event in DONE for line in (event, "")]},
        {"events": STREAM["response"]},
        DONE,
    ],
    ids=lambda _: "",
)
def test_events_are_the_list_of_chunks(tmp_path, response):
    run = check(save(tmp_path, STREAM, {**STREAM, "response": response}))
    assert run.status == 0
    assert results(run)[1] == results(run)[0]


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (RAW[: len(RAW) // 2], "incomplete_stream"),
        ({"events": [DONE[0], "data: {oops", *DONE[1:]]}, "malformed_response"),
        ("Bad Gateway", "malformed_response"),
    ],
    ids=["cut", "damaged", "not-events"],
)
def test_damaged_events_get_a_verdict(tmp_path, response, reason):
    run = check(save(tmp_path, {**STREAM, "response": response}))
    assert (run.status, run.objects[0]["reason"]) == (3, reason)


def test_events_cannot_stand_in_for_the_delivered_choice(tmp_path):
    response = {"choices": [{"message": {"content": "other"}}], "events": DONE}
    run = check(save(tmp_path, {**GOOD, "response": response}))
    assert run.objects[0]["reason"] == "missing_evidence"


def test_response_in_a_file_of_its_own(tmp_path):
    request = save(tmp_path, STREAM["request"], name="request.json")
    assert check_bytes(tmp_path, RAW.encode("utf-16"), "--request", request).status == 0
    assert "add --request" in check_bytes(tmp_path, RAW.encode()).objects[0]["detail"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"exported on Monday", "found 'exported on Monday'"),
        (b"null", "found 'null'"),
        (b'{"request": {},}', "not valid JSON"),
        (b'{"request": {}}', "no `response`"),
        (b'{"request": {}, "response": {}}', "no `inference_id`"),
        (b'{"request": "caf\xe9"}', "save the file as UTF-8"),
        (b'{"request": ' + b"[" * 100_000, "nested too deeply"),
        (json.dumps({**GOOD, "executor": []}).encode(), "`executor` must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_record_names_its_line_and_the_rest_go_on(tmp_path, line, cause):
    run = check_bytes(tmp_path, b"\n".join([LINE.encode(), line, LINE.encode()]))
    assert run.verdicts == [(1, "honest"), (3, "error"), (4, "honest")]
    assert cause in run.objects[1]["detail"]
    assert run.status == 2


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("first", [{}, {"logged_at": 5}])
def test_reading_recovers_from_a_record_cut_anywhere(indent, first):
    whole = json.dumps(first | made_up_record("a", length=1), indent=indent)
    for end in range(1, len(whole)):
        text = io.StringIO(f"{whole[:end]}\n{whole}\n")
        cut, *rest = splitting.split_objects(text)
        assert (cut.line, bool(cut.problem)) == (1, True)
        next_line = 2 + whole.count("\n", 0, end)
        if indent and whole[:end].rstrip().endswith((",", ":", "[")):
            # The next record reads as this one's value, so it is named as lost.
            last_line = next_line + whole.count("\n")
            assert f"Lines 1 to {last_line} were skipped" in cut.problem
        else:
            assert rest == [(next_line, whole, None)], whole[:end]


VALUES = st.recursive(
    st.none() | st.integers() | st.text('\\"{}[],:\n aé'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('\\"{a'), inner),
    max_leaves=8,
)


@seeded(150)
@given(
    values=st.lists(VALUES, max_size=3),
    indent=st.sampled_from([None, 0, 2]),
    as_array=st.booleans(),
    segment=st.integers(1, 40),
)
def test_splitting_agrees_with_a_parser(values, indent, as_array, segment):
    objects = [{"value": value} for value in values]
    parts = [objects] if as_array else objects
    text = "\n".join(json.dumps(part, indent=indent) for part in parts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitting, "SEGMENT_CHARS", segment)
        pieces = list(splitting.split_objects(io.StringIO(text)))
    assert [json.loads(piece.text) for piece in pieces] == objects


def test_record_over_the_limit_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "MAX_BODY_BYTES", 2 * len(LINE))
    run = check(save(tmp_path, made_up_record("long", length=100), GOOD))
    assert run.verdicts == [(1, "error"), (2, "honest")]
    assert "over the limit" in run.objects[0]["detail"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "holds no record"),
        (b"[]", "holds no record"),
        (b"[" + LINE.encode(), "array is never closed"),
        (gzip.compress(LINE.encode())[:-6], "gzip data is damaged"),
        (LINE.encode("utf-16")[:-1], "truncated data"),
        (b"PK\x03\x04", "zip file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_file_never_passes(tmp_path, data, cause):
    run = check_bytes(tmp_path, data, save(tmp_path, GOOD))
    assert run.status == 2
    assert cause in run.objects[-3]["detail"]
    assert run.objects[-2]["verdict"] == "honest"


def test_a_server_is_sent_all_that_the_record_holds(tmp_path):
    bodies = [d.body for d in DOCUMENTS if d.outcome == "response_rewritten"]
    lines = [b if isinstance(b, bytes) else json.dumps(b).encode() for b in bodies]
    data = b"\n".join([*lines, json_lines(*RECORDS).encode()])

    def send(body):
        return validate_offline(decode_document(encode_body(body))).model_dump()

    (tmp_path / "input").write_bytes(data)
    records = list(read_records([str(tmp_path / "input")]))
    assert len(records) == len(lines) + len(RECORDS)
    for record in records:
        assert send(record.body) == validate_offline(record.body).model_dump()


def test_the_reader_has_the_validators_limits():
    for name in "MAX_BODY_BYTES", "MAX_CONTAINERS":
        assert getattr(splitting, name) == getattr(document, name)
