# SPDX-License-Identifier: Apache-2.0
"""`vllm validate check --url`: keys, retries and concurrency."""

import socket
import threading
import time

import aiohttp
import pytest

from tests.support.answers import message_of
from tests.support.saved_answers import (
    Reply,
    made_up_record,
    made_up_result,
    stand_in_server,
)
from tests.support.servers import API_KEY
from tests.v1.validation.cli_runner import check, sample, save, validate
from vllm_verify.cli import outcomes, retrying
from vllm_verify.client import retry_after

ROUTE = "/v1/chat/completions/validate"
RECORDS = [made_up_record(f"id-{index}") for index in range(12)]


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(retrying, "_FIRST_DELAY", 0.001)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def honest(body, request=None):
    return Reply(made_up_result(body))


def error(status, message="no", **headers):
    return Reply({"error": {"message": message}}, status, headers)


def check_with(answer, tmp_path, records, *options):
    with stand_in_server(answer) as url:
        return check(save(tmp_path, *records), "--url", url, *options)


def scripted(*replies):
    """These replies first, and honest ones after them."""

    def answer(body, request):
        answer.times.append(time.monotonic())
        turn = len(answer.times) - 1
        return replies[turn] if turn < len(replies) else honest(body)

    answer.times = []
    return answer


def test_api_key(tmp_path, monkeypatch):
    def guarded(body, request):
        is_known = request.headers["Authorization"] == "Bearer s3cret"
        return honest(body) if is_known else error(401)

    refused = check_with(guarded, tmp_path, RECORDS)
    assert (refused.status, refused.verdicts) == (2, [(1, "error")])
    assert "--api-key" in refused.objects[0]["detail"]
    assert refused.summary["stopped"]
    assert check_with(guarded, tmp_path, RECORDS, "--api-key", "s3cret").status == 0
    monkeypatch.setenv("VLLM_API_KEY", "s3cret\n")
    assert check_with(guarded, tmp_path, RECORDS).status == 0


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", ROUTE])
def test_url_forms_and_body(tmp_path, suffix):
    seen = []

    def answer(body, request):
        seen.append((request.path, body))
        return honest(body)

    body = {**RECORDS[0], "stages": ["replay"], "signature": "s", "public_key": "k"}
    with stand_in_server(answer) as url:
        path = save(tmp_path, {**body, "executor": "ours alone"})
        assert check(path, "--url", f"{url}/proxy{suffix}").status == 0
    assert seen == [(f"/proxy{ROUTE}", body)]


def test_busy_server_is_retried_no_sooner_than_it_asks(tmp_path):
    answer = scripted(
        error(429, **{"Retry-After": "0.3"}),
        error(503, **{"Retry-After": "Mon, 01 Jan 2001 00:00:00 GMT"}),
        error(503, **{"Retry-After": "soon"}),
        Reply(None, status=None),
        error(502),
    )
    assert check_with(answer, tmp_path, RECORDS[:1]).status == 0
    assert len(answer.times) == 6
    assert answer.times[1] - answer.times[0] >= 0.3


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (error(503, **{"Retry-After": "9999"}), "503: no. It is busy for longer than"),
        (error(404, "Not Found"), "does not validate"),
        (Reply("", 307, {"Location": "/elsewhere"}), "does not validate"),
        (Reply({"verdict": "honest"}), "not a validation result"),
        (Reply(made_up_result(RECORDS[0], float("nan"))), "not a validation result"),
    ],
)
def test_trouble_that_no_record_can_pass_stops_the_run(tmp_path, reply, cause):
    run = check_with(lambda *_: reply, tmp_path, RECORDS)
    assert (run.status, run.verdicts) == (2, [(1, "error")])
    assert cause in run.objects[0]["detail"]


@pytest.mark.parametrize("status", [400, 404, 413, 500])
def test_refused_record_does_not_stop_the_rest(tmp_path, status):
    def answer(body, request):
        return error(status, "Too odd.") if body == RECORDS[1] else honest(body)

    run = check_with(answer, tmp_path, RECORDS[:3])
    assert run.verdicts == [(1, "honest"), (2, "error"), (3, "honest")]
    assert run.objects[1]["detail"] == f"The server answered {status}: Too odd."


def test_timeout(tmp_path):
    def slow(body, request):
        time.sleep(0.5)
        return Reply(None, status=None)

    run = check_with(slow, tmp_path, RECORDS[:1], "--timeout", "0.1")
    assert "--timeout" in run.objects[0]["detail"]


def test_nothing_listening_and_password_kept_out_of_output(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://me:s3cret@127.0.0.1:{reserved.getsockname()[1]}"
        run = validate("check", save(tmp_path, *RECORDS), "--url", url)
    assert run.status == 2
    assert run.out.count("Cannot reach") == 1
    assert "s3cret" not in run.out + run.err


def test_requests_overlap_up_to_the_limit_and_results_keep_their_order(tmp_path):
    together, active, counts = threading.Barrier(4, timeout=20), set(), []

    def answer(body, request):
        active.add(request)
        together.wait()
        counts.append(len(active))
        time.sleep(0.05 * (RECORDS.index(body) % 4 == 0))
        active.remove(request)
        return honest(body)

    run = check_with(answer, tmp_path, RECORDS, "--concurrency", "4")
    assert run.verdicts == [(line, "honest") for line in range(1, 13)]
    assert max(counts) == 4


def test_input_is_read_only_a_little_ahead():
    items = iter(range(1000))
    results = outcomes.map_ahead(str, items, concurrency=2)
    assert next(results) == "0"
    time.sleep(0.1)
    assert next(items) < 10
    results.close()


def test_a_crash_in_a_thread_is_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(retrying.Retrying, "validate", lambda *_: 1 / 0)
    assert check_with(honest, tmp_path, RECORDS).status == 70


FAILED = Reply(
    {
        "object": "validation",
        "verdict": "inconclusive",
        "reason": "validator_error",
        "fault": "validator",
    }
)


@pytest.mark.parametrize(
    "replies",
    [
        [FAILED],
        [FAILED, error(500)],
        [FAILED, Reply(None, status=None), *[error(503)] * 4],
    ],
)
def test_passing_validator_error_is_tried_again(tmp_path, replies):
    run = check_with(scripted(*replies), tmp_path, RECORDS[:1])
    assert (run.status, run.verdicts) == (0, [(1, "honest")])


@pytest.mark.parametrize(("options", "tries"), [([], 3), (["--retry-for", 0], 1)])
def test_lasting_validator_error_stays_the_verdict(tmp_path, options, tries):
    answer = scripted(*[FAILED] * 9)
    run = check_with(answer, tmp_path, RECORDS[:1], *options)
    assert (run.status, run.objects[0]["reason"]) == (3, "validator_error")
    assert len(answer.times) == tries


def test_server_that_dies_on_its_first_record_is_waited_for(tmp_path, monkeypatch):
    refused = aiohttp.ClientConnectorError(None, ConnectionRefusedError())
    troubles = [aiohttp.ServerDisconnectedError(), *[refused] * 4]
    post = aiohttp.ClientSession.request

    def restarting(*args, **options):
        if troubles:
            raise troubles.pop(0)
        return post(*args, **options)

    monkeypatch.setattr(aiohttp.ClientSession, "request", restarting)
    assert check_with(honest, tmp_path, RECORDS[:1]).status == 0


@pytest.mark.parametrize("zone", ["WEST+8", "EAST-9"])
@pytest.mark.parametrize(
    "form",
    ["%a %b %e %H:%M:%S %Y", "%a, %d %b %Y %H:%M:%S GMT", "%A, %d-%b-%y %H:%M:%S GMT"],
)
def test_retry_after_dates_are_utc(zone, form):
    date = time.strftime(form, time.gmtime(time.time() + 600))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            assert 500 < retry_after({"Retry-After": date}) <= 600
    finally:
        time.tzset()


def test_says_what_the_server_left_unchecked(tmp_path):
    reply = Reply({"object": "validation", "verdict": "honest"})
    assert check_with(lambda *_: reply, tmp_path, RECORDS[:2]).summary["notes"] == [
        "The model was not checked for 2 honest answers.",
        "The delivered text was not checked for 2 honest answers.",
    ]


def test_real_server_decides_what_stage_1_cannot(server, tmp_path):
    reworded = sample("1.0.0")
    message_of(reworded["response"])["content"] = "Something else."
    path = save(tmp_path, sample("greedy"), reworded)
    assert check(path).verdicts == [(1, "inconclusive"), (2, "honest")]

    page = tmp_path / "report.html"
    run = check(path, "--url", server.url, "--api-key", API_KEY, "--report", page)
    assert run.verdicts == [(1, "honest"), (2, "fraud")]
    assert run.summary["executors"][0]["pooled"] == 1
    assert "shaded by Stage 2 score" in page.read_text()
    assert "refuses the API key" in check(path, "--url", server.url).out
