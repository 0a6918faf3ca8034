# SPDX-License-Identifier: Apache-2.0
"""Whatever a provider or a client does, the other side sees it as it is."""

import asyncio
import http.client
import threading

import pytest
import requests
from aiohttp import web

from tests.audit.asking import post
from tests.support.auditor import EVERY_ANSWER, Auditor, eventually
from tests.support.stand_ins import standing_in
from vllm_audit.gateway.added_fields import AddedField, ProviderRequest
from vllm_audit.gateway.events import EventFilter
from vllm_audit.gateway.exchange import MAX_ANSWER_BYTES
from vllm_audit.gateway.relay import MAX_REQUEST_BYTES
from vllm_audit.gateway.reply_filter import ReplyFilter
from vllm_verify.wire.routes import Route

pytestmark = pytest.mark.xdist_group("auditor")

EVENT = b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n'


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with standing_in() as stand_in:
        own = (
            "--provider",
            f"acme={stand_in.url}/v1",
            "--provider",
            "gone=http://127.0.0.1:1",
        )
        with Auditor(
            tmp_path_factory.mktemp("audit"), "serve", *own, *EVERY_ANSWER
        ) as auditor:
            yield auditor, stand_in


@pytest.fixture
def when(pair):
    """Sets what the provider does, and returns the auditor."""
    auditor, stand_in = pair

    def set_up(misbehaviour):
        stand_in.misbehaviour = misbehaviour
        return auditor

    yield set_up
    stand_in.misbehaviour = None
    assert post(auditor).ok


async def begin_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    await response.write(EVENT)
    return response


@pytest.mark.parametrize(
    ("status", "kind", "body"),
    [
        (400, "application/json", b'{"error": "no"}'),
        (429, "text/plain", b"Slow down"),
        (500, "text/html", b"<h1>Oops"),
        (307, "text/plain", b""),
        (200, "application/json", b'{"choices": [\xff'),
        (200, "application/json", b"[" * 100_000),
        (
            200,
            "text/event-stream",
            b"data: {oops\n\n: ping\r\n\r\ndata: [1]\n\ndata: cut",
        ),
    ],
    ids=range(7),
)
def test_errors_and_damage_pass_as_they_are(when, status, kind, body):
    paths = []

    async def reply(request):
        paths.append(request.path)
        headers = {"Retry-After": "7", "Location": "/v1/chat/completions?again"}
        return web.Response(
            status=status, body=body, content_type=kind, headers=headers
        )

    got = post(when(reply), options={"allow_redirects": False})
    assert (got.status_code, got.content, got.headers["Retry-After"]) == (
        status,
        body,
        "7",
    )
    assert len(paths) == (2 if status == 400 else 1)


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
def test_a_huge_answer_passes_and_is_counted(when, kind):
    block, count = b"x" * 2**20, MAX_ANSWER_BYTES // 2**20 + 2

    async def reply(request):
        response = web.StreamResponse(headers={"Content-Type": kind})
        await response.prepare(request)
        for _ in range(count):
            await response.write(block)
        return response

    got = post(auditor := when(reply), options={"stream": True})
    assert sum(map(len, got.iter_content(2**20))) == count * len(block)
    eventually(lambda: "too_large" in auditor.provider("acme")["skipped"])


def test_a_huge_request_is_refused(pair):
    got = post(pair[0], "x" * MAX_REQUEST_BYTES)
    assert got.status_code == 413 and str(MAX_REQUEST_BYTES) in got.text


def test_a_slow_stream_comes_as_it_is_made_and_leaving_cancels_it(when):
    cancelled = threading.Event()

    async def reply(request):
        await begin_stream(request)
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    with post(auditor := when(reply), stream=True, options={"stream": True}) as got:
        assert next(got.iter_content(None)) == EVENT
    assert cancelled.wait(30)
    eventually(lambda: "client_left" in auditor.provider("acme")["skipped"])


def test_leaving_before_the_headers_cancels_too(when):
    cancelled = threading.Event()

    async def reply(_):
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    with pytest.raises(requests.Timeout):
        post(when(reply), options={"timeout": 2})
    assert cancelled.wait(30)


def test_a_broken_stream_breaks_for_the_app_and_is_still_picked(when):
    async def reply(request):
        response = await begin_stream(request)
        await asyncio.sleep(0.2)
        request.transport.abort()
        return response

    before = (auditor := when(reply)).provider("acme")["pending"]
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        post(auditor, stream=True)
    assert auditor.provider("acme")["pending"] == before + 1


@pytest.mark.parametrize(("name", "status"), [("gone", 502), ("nobody", 404)])
def test_the_gateways_own_errors_name_the_provider(pair, name, status):
    got = post(pair[0], name=name)
    assert got.status_code == status and name in got.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/acme/v1/../hook", {}, 400),
        ("/acme/v1/%2e%2e/hook", {}, 400),
        ("/acme/v1/%252e%252e%2fhook", {}, 400),
        ("/acme/v1/chat/completions", {"Host": "site.invalid"}, 403),
        ("/acme/v1/chat/completions", {"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_it_serves_only_this_machine_and_only_under_the_base(
    pair, path, headers, status
):
    auditor, stand_in = pair
    connection = http.client.HTTPConnection(auditor.url.removeprefix("http://"))
    connection.request("POST", path, "{}", headers)
    assert (connection.getresponse().status, stand_in.notices) == (status, [])


@pytest.mark.parametrize("end", [b"\n\n", b"\r\n\r\n", b"\r\r", b"\n\r\n"])
def test_events_may_be_cut_anywhere(end):
    events = b'data: {"choices":[{"token_ids":[1]}]}', b": ping", b"data: [DONE]", b""
    stream = end.join(events)
    for size in range(1, len(stream)):
        events = EventFilter(
            ReplyFilter(ProviderRequest({}, Route.CHAT, {AddedField.TOKEN_IDS}))
        )
        parts = [events.feed(stream[i : i + size]) for i in range(0, len(stream), size)]
        assert b"".join(parts) == b'data: {"choices":[{}]}' + end + b": ping" + end
        assert events.rest() == b"data: [DONE]" + end
