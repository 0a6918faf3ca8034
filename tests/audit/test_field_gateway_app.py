# SPDX-License-Identifier: Apache-2.0
"""The app gets what it would have got, and no provider's reply escapes the count."""

import asyncio
import gzip
import json
import sqlite3
import threading
import time
import zlib
from contextlib import closing

import brotli
import pytest
import requests
from aiohttp import web

from tests.audit.asking import decoded, post
from tests.audit.field import field_of_providers
from tests.support.auditor import EVERY_ANSWER, Auditor
from vllm_audit.answers.bulk import without_logprobs
from vllm_audit.gateway.added_fields import AddedField, ProviderRequest
from vllm_audit.gateway.reply_filter import ReplyFilter
from vllm_verify.wire.routes import Route

pytestmark = pytest.mark.xdist_group("gateway app")

JSON, EVENTS = "application/json", "text/event-stream"
DONE = b"data: [DONE]\n\n"
ERROR = b'{"error": {"message": "Overloaded"}}'
CHOICES = b'"choices": [{"message": {"content": "Hi"}, "token_ids": [1]}]'
ANSWER = b"{%b}" % CHOICES
# One frame of one raw block.
ZSTD = b"\x28\xb5\x2f\xfd\x20%c%b%b" % (
    len(ANSWER),
    (8 * len(ANSWER) + 1).to_bytes(3, "little"),
    ANSWER,
)


def event(data):
    return b"data: %b\n\n" % data


@pytest.fixture(scope="module")
def give(tmp_path_factory):
    with field_of_providers(tmp_path_factory.mktemp("audit"), {}) as give:
        yield give


@pytest.fixture
def provider(give):
    return give()


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        *((status, ERROR, JSON) for status in (400, 403, 404, 409, 422, 500, 200)),
        (200, event(ERROR) + DONE, EVENTS),
    ],
    ids=lambda value: value if isinstance(value, int | str) else "",
)
def test_however_a_field_is_refused_the_app_gets_its_answer(
    provider, status, body, kind
):
    provider.refuses(lambda request: "seed" in request, status, body.decode(), kind)
    for _ in range(8):
        reply = provider.ask(stream=kind == EVENTS)
        assert reply.ok and "three" in reply.text and "error" not in reply.text
    assert "seed" not in provider.received[-2] | provider.received[-1]
    assert provider.received[-1]["return_token_ids"]


@pytest.mark.parametrize(
    ("status", "sent"),
    [(400, 2), (404, 2), (401, 1), (429, 1), (502, 1), (503, 1), (529, 1)],
)
def test_an_error_that_is_not_ours_is_sent_twice_at_most_and_teaches_nothing(
    provider, status, sent
):
    provider.refuses(lambda request: "bad" in request, status)
    for count in range(1, 5):
        assert provider.ask(bad=True).status_code == status
        assert len(provider.received) == sent * count
    assert provider.ask().ok and "inference_id" in provider.received[-1]


@pytest.mark.parametrize(
    ("kind", "idle", "body"),
    [
        (JSON, b"\n", ANSWER),
        (JSON, b" \r\n", ANSWER),
        (EVENTS, b"\n", event(ANSWER)),
        (EVENTS, b": waiting\n", event(ANSWER)),
    ],
    ids=range(4),
)
def test_bytes_that_keep_a_connection_alive_pass_as_they_come(
    provider, kind, idle, body
):
    has_arrived = threading.Event()

    async def reply(http):
        response = web.StreamResponse(headers={"Content-Type": kind})
        await response.prepare(http)
        await response.write(idle)
        await asyncio.to_thread(has_arrived.wait, 60)
        await response.write(body)
        return response

    provider.misbehaviour = reply
    parts = provider.ask(options={"stream": True, "timeout": 20}).iter_content(None)
    assert next(parts) == idle
    has_arrived.set()
    rest = b"".join(parts)
    assert b'"Hi"' in rest and b"token_ids" not in rest
    assert body.decode() in provider.samples(1)[0]["response"]


def test_usage_that_comes_unasked_is_kept(provider):
    last = b'{"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}'
    body = event(last) + event(b'{"choices": [], "usage": {"cost": 1}}') + DONE
    provider.replies(body, EVENTS)
    assert [provider.ask(stream=True).content for _ in range(3)] == [body] * 3


def test_usage_that_we_asked_for_is_checked_and_stripped(provider):
    assert all("usage" not in provider.ask(str(i), stream=True).text for i in range(2))
    assert "usage" in provider.samples(2)[1]["response"]


def test_cookies_return_to_their_provider_alone(give):
    own, other, cookies = give(), give(), []

    async def reply(http):
        cookies.append(http.headers.get("Cookie"))
        scope = "Domain=acme.invalid; Path=/; Secure; HttpOnly"
        headers = [("Set-Cookie", f"a=1; {scope}"), ("Set-Cookie", "path=2")]
        return web.Response(body=ANSWER, headers=headers)

    own.misbehaviour = other.misbehaviour = reply
    with requests.Session() as session:
        for each in own, own, other:
            session.post(f"{own.auditor.url}/{each.name}/v1/chat/completions", json={})
    assert cookies == [None, "a=1; path=2", None]


def test_headers_that_connection_names_stop_at_the_gateway(provider):
    headers, seen = {"Connection": "keep-alive, X-HOP", "X-Hop": "1", "X-End": "1"}, []

    async def reply(http):
        seen.append(http.headers)
        return web.Response(body=ANSWER, headers=headers)

    provider.misbehaviour = reply
    seen.append(provider.ask(options={"headers": headers}).headers)
    assert [("X-Hop" in got, "X-End" in got) for got in seen] == [(False, True)] * 2


def nested(depth):
    return b'{%b, "x": %b%b}' % (CHOICES, b"[" * depth, b"]" * depth)


ODD_ANSWERS = {
    "201": (ANSWER, JSON, 201),
    "a stream under 206": (event(ANSWER) + DONE, EVENTS, 206),
    "130 deep": (nested(130), JSON),
    "300 deep": (nested(300), JSON),
    "a lone surrogate": (b'{%b, "x": "\\ud800"}' % CHOICES, JSON),
    "-Infinity": (b'{%b, "x": [-Infinity, NaN]}' % CHOICES, JSON),
    "-Infinity in an event": (event(b'{%b, "x": -Infinity}' % CHOICES), EVENTS),
    "a broken character": (b'{%b, "x": "\xe2\x82"}' % CHOICES, JSON),
    "a byte order mark": (b"\xef\xbb\xbf" + ANSWER, JSON),
    "one before a stream": (b"\xef\xbb\xbf" + event(ANSWER), EVENTS),
    "several data lines": (b"data: {\nid: 1\ndata: %b\r\ndata:}\n\n" % CHOICES, EVENTS),
    "lines that end in CR": (b"id: 1\rdata: %b\r\r" % ANSWER, EVENTS),
    "an event with no end": (b"data: " + ANSWER, EVENTS),
    "JSON as text": (ANSWER, "text/plain"),
    "JSON as a stream": (ANSWER, EVENTS),
    "a stream as JSON": (event(ANSWER) + DONE, JSON),
    "gzip": (gzip.compress(ANSWER), JSON, 200, {"Content-Encoding": "gzip"}),
    "deflate": (zlib.compress(ANSWER), JSON, 200, {"Content-Encoding": "deflate"}),
    "Brotli": (brotli.compress(ANSWER), JSON, 200, {"Content-Encoding": "br"}),
    "zstd": (ZSTD, JSON, 200, {"Content-Encoding": "zstd"}),
    "SGLang's ids": (ANSWER[:-2] + b', {"response_token_ids": [1]}]}', JSON),
    "an error beside choices": (b'{"error": "No", %b}' % CHOICES, JSON),
    "an error after output": (event(ANSWER) + event(ERROR), EVENTS),
    "an error before output": (event(ERROR) + event(ANSWER), EVENTS),
    "another route's end": (
        event(b'{"type": "response.completed", "error": 1}') + event(ANSWER),
        EVENTS,
    ),
}


@pytest.mark.parametrize("case", ODD_ANSWERS)
def test_an_odd_answer_is_stripped_and_judged(provider, case):
    provider.replies(*(reply := ODD_ANSWERS[case]))
    got = provider.ask()
    assert got.status_code == (*reply, 200)[2]
    assert b'"content":"Hi"' in got.content and b"token_ids" not in got.content
    for kept in b"-Infinity", b"NaN", b"\\ud800", b"[" * 130, b"id: 1":
        assert (kept in got.content) == (kept in reply[0])
    assert CHOICES.decode()[:-1] in provider.samples(1)[0]["response"]
    assert not provider.standing()["skipped"]


@pytest.mark.parametrize(
    "reply",
    [
        (nested(100_000), JSON),
        (b"", JSON, 204),
        (b"<h1>Hi", "text/html"),
        (b"\x1f\x9d\x90", JSON, 200, {"Content-Encoding": "compress"}),
        (b'{"error": 1, "Choices": [{"message": {"content": "Hi"}}]}', JSON),
        (ERROR + ANSWER, JSON),
        (b"data: %b\ndata: %b\n\n" % (ERROR, ANSWER), EVENTS),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_passes_and_reaches_the_queue(provider, reply):
    provider.replies(*reply)
    got = provider.ask()
    assert got.content == reply[0]
    assert ("Content-Encoding" in got.headers) == (len(reply) == 4)
    assert provider.samples(1)[0]["response"] == reply[0].decode(errors="replace")


OPENING = event(b'{"choices": [{"index": 0, "delta": {"role": "assistant"}}]}')
FAILED = b'{"error": {}, "choices": [{"delta": {"content": ""}, "error": {"code": 1}}]}'


@pytest.mark.parametrize(
    "reply",
    [
        (ERROR, JSON),
        (b'{"object": "error", "message": "No"}', JSON),
        (b'{"error": "No", "choices": []}', JSON, 201),
        (event(ERROR), EVENTS),
        (b": waiting\n\n" + OPENING + event(FAILED) + DONE, EVENTS),
        (event(b'{"response": {"error": {"code": 1}, "output": []}}'), EVENTS),
        (ERROR, JSON, 500),
    ],
    ids=range(7),
)
def test_an_error_is_counted_as_one_and_not_as_an_answer(provider, reply):
    provider.replies(*reply)
    assert provider.ask().content == reply[0]
    assert provider.skipped() == {"provider_error": 1}
    assert provider.standing()["answers"] == 0 and len(provider.received) <= 2


def test_a_body_that_cannot_be_unpacked_is_an_error(provider):
    provider.replies(ANSWER, headers={"Content-Encoding": "gzip"})
    reply = provider.ask()
    assert reply.status_code == 502 and "cannot be unpacked" in reply.text
    assert provider.skipped() == {"provider_error": 1}


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"},
        {"Origin": "http://site.invalid"},
        {"Origin": "null"},
    ],
    ids=range(5),
)
def test_another_site_may_link_to_the_page_and_no_more(provider, headers):
    url = provider.auditor.url
    for method in "GET", "HEAD", "OPTIONS", "POST":
        reply = requests.request(
            method, f"{url}/{provider.name}/v1/models", headers=headers
        )
        assert reply.status_code == 403
    assert not provider.received
    assert requests.get(url, headers=headers).ok


def test_no_cors_header_comes_back(provider):
    allowed = {"Access-Control-Allow-Origin": "*", "access-control-max-age": "9"}
    provider.replies(ANSWER, headers=allowed)
    for reply in provider.ask(), provider.auditor.get(f"/{provider.name}/v1/models"):
        assert (
            reply.ok and "access-control" not in json.dumps(dict(reply.headers)).lower()
        )


def test_a_locked_database_does_not_hold_the_app(stand_in, tmp_path):
    # A host's name is looked up in a thread, as the database is used in threads.
    url = stand_in.url.replace("127.0.0.1", "localhost")
    options = "--provider", f"acme={url}/v1", "--validator", stand_in.url
    options += *EVERY_ANSWER, "--concurrency", "64"
    with Auditor(tmp_path, "serve", *options) as auditor:
        with closing(sqlite3.connect(tmp_path / "vllm-audit.db", timeout=60)) as db:
            db.execute("BEGIN EXCLUSIVE")
            time.sleep(1)  # Every worker now waits.
            # Each wait for the lock is 30 s, so no answer here has been behind one.
            for stream in False, True, False:
                assert decoded(post(auditor, stream=stream, options={"timeout": 15}))
        assert auditor.checked("acme", 3)["honest"] == 3


@pytest.mark.parametrize("added", [(), ("logprobs",), ("token_ids", "artifact")])
@pytest.mark.parametrize("odd", ["0", "NaN", '"\\ud800"', "1e999", "1" * 30])
def test_a_long_answer_is_stripped_as_a_short_one_is(added, odd, monkeypatch):
    bulk = dict.fromkeys(("logprobs", "token_ids", "artifact"), [1] * 10_000)
    choice = {"message": {"content": "é"}, "finish_reason": "stop", **bulk}
    body = json.dumps({"choices": [choice] * 2, "usage": {"completion_tokens": 7}})
    body = f'{body[:-1]}, "odd": {odd}}}'.encode()

    def filtered():
        own = ReplyFilter(ProviderRequest({}, Route.CHAT, {*map(AddedField, added)}))
        return own.stripped(body), (own.has_artifact, own.has_tokens, own.billed)

    long = filtered()
    monkeypatch.setattr("vllm_audit.gateway.reply_filter._LONG_BYTES", len(body))
    assert long == filtered() and long[1] == (True, True, [0, 7])
    assert json.loads(long[0])["choices"][1].get("token_ids") == (
        None if "token_ids" in added else bulk["token_ids"]
    )


@pytest.mark.parametrize("form", ["{}", "data: 1\n\ndata: {}\n\ndata: [DONE]\n\n"])
def test_only_the_logprobs_of_a_choice_are_left_unread(form):
    def text(logprobs, number="0.5"):
        said = f'"delta":{{"content":"é\ud800","logprobs":{number}}}'
        return form.format(f'{{"choices":[{{{said},"logprobs":{logprobs}}}]}}')

    assert without_logprobs(text("[1]")) == text("null")
    assert without_logprobs(odd := text("[1]", "NaN")) == odd
