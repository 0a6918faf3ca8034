# SPDX-License-Identifier: Apache-2.0
"""A validator is down, broken or the wrong one. No answer or provider pays for it."""

import re
import socket
import time

import pytest
from aiohttp import web

from tests.audit.asking import FRAUD, post
from tests.audit.troubled import (
    CLEAN,
    error,
    excuse,
    metrics_of,
    prompt_of,
    troubled,
    validators_of,
)
from tests.support.auditor import EVERY_ANSWER, Auditor, eventually
from tests.support.stand_ins import ENOUGH

ACCUSING, DAMNING = {"evidence": 5}, FRAUD | {"evidence": 12}
# The cause, the validator's reply, and what the page says.
TROUBLES = (
    ("broken", lambda: error(500), "fails with an error"),
    ("broken", lambda: error(504), "fails with an error"),
    ("unknown_model", lambda: error(404), "does not serve the model"),
    ("not_a_validator", lambda: web.Response(status=404), "not answer as a validator"),
    ("key_refused", lambda: error(401), "refuses the key"),
    ("busy", lambda: error(503), "is busy"),
    ("self_check_failed", lambda: excuse("self_check_failed"), "fails its self-check"),
    ("validator_error", lambda: excuse("validator_error"), "fails while it judges"),
    ("distance_unavailable", lambda: excuse("distance_unavailable"), "cannot run"),
    ("reference_failed", lambda: excuse("reference_failed"), "no usable scores"),
)


@pytest.fixture
def stand_in():
    with troubled() as started:
        yield started


def providers(stand_in, *names):
    return [f"--provider={name}={stand_in.url}/v1" for name in names]


def states(auditor):
    listed = auditor.get("/api/providers").json()["providers"]
    return {each["name"]: each["state"] for each in listed}


def test_answers_wait_out_every_trouble_and_the_page_says_why(watch, stand_in):
    names = [f"p{index}" for index in range(len(TROUBLES))]
    auditor = watch(*providers(stand_in, *names))
    idle = auditor.provider("acme")
    assert idle["state"] == "unchecked" and "no answer has passed" in idle["why"]

    for name, (cause, reply, words) in zip(names, TROUBLES, strict=True):
        stand_in.fails = lambda _, reply=reply: reply()
        post(auditor, name=name)
        found = eventually(lambda n=name: (p := auditor.provider(n))["waiting"] and p)
        assert (found["state"], found["waiting"]) == ("unchecked", {cause: 1})
        assert words in found["why"] and stand_in.url in found["why"]
        assert words in auditor.get("/").text
        health = validators_of(auditor)[stand_in.url]
        assert health["trouble"] == cause and health["trouble_since"] <= time.time()
        metrics = metrics_of(auditor)
        assert metrics["validator_up", stand_in.url] == 0
        assert metrics["validator_troubles_total", *sorted((cause, stand_in.url))] >= 1

        stand_in.fails = lambda _: None
        found = auditor.checked(name, 1)
        assert (found["honest"], found["pending"], found["skipped"]) == (1, 0, {})
    health = validators_of(auditor)[stand_in.url]
    assert (health["trouble"], health["verdicts"]) == (None, len(TROUBLES))
    assert health["troubles"].keys() == {cause for cause, *_ in TROUBLES}


def test_no_validator_and_one_that_is_down_are_named(stand_in, tmp_path):
    serving = "serve", *providers(stand_in, "acme"), *EVERY_ANSWER
    with Auditor(tmp_path, *serving) as auditor, socket.socket() as deaf:
        post(auditor)
        found = auditor.provider("acme")
        assert found["state"] == "unchecked" and "No validator" in found["why"]
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with Auditor(tmp_path, "work", "--validator", address):
            reason = f"{address} cannot be reached"
            eventually(lambda: reason in auditor.provider("acme")["why"])
        with Auditor(tmp_path, "work", "--validator", stand_in.url):
            assert auditor.checked("acme", 1)["honest"] == 1


def test_a_validator_is_left_alone_for_as_long_as_it_asks(watch, stand_in):
    auditor = watch()
    stand_in.fails = lambda _: error(429, **{"Retry-After": "3"})
    post(auditor)
    eventually(lambda: auditor.provider("acme")["waiting"])
    stand_in.fails = lambda _: None
    post(auditor, "Another")
    auditor.checked("acme", 2)
    assert stand_in.asked_at[1] - stand_in.asked_at[0] >= 3


def test_stuck_answers_leave_room_and_time_for_the_rest(
    watch, stand_in, tmp_path, db_url
):
    def fails(body):
        if body["request"]["model"] != "m":
            return error(404)
        return error(500) if prompt_of(body) == "Poison" else None

    def is_turned_away():
        post(auditor, model="other")
        time.sleep(0.3)
        return auditor.provider("acme")["skipped"]

    (tmp_path / "a.toml").write_text("max_pending = 16\nconcurrency = 1")
    auditor, stand_in.fails = watch("--config", "a.toml", "--db", db_url), fails
    post(auditor, "Poison")
    assert eventually(is_turned_away).keys() == {"queue_full"}
    stuck = auditor.provider("acme")["pending"]
    for index in range(3):
        post(auditor, str(index))
    found = auditor.checked("acme", 3)
    assert (found["honest"], found["pending"]) == (3, stuck)
    assert found["waiting"] == {"unknown_model": stuck - 1, "broken": 1}
    assert stuck < 16


def test_a_refusal_is_held_against_whoever_caused_it(watch, stand_in, db_url):
    def fails(body):
        if prompt_of(body) == "Bad request":
            return error(400, "No such role")
        if prompt_of(body) == "Deploy" and len(stand_in.asked_at) == 1:
            return error(400)
        is_bad = prompt_of(body).isdigit() and "choices" in body["response"]
        return error(int(prompt_of(body)), "Too deep") if is_bad else None

    auditor, stand_in.fails = watch("--db", db_url), fails
    post(auditor, "Deploy")
    assert auditor.checked("acme", 1)["honest"] == 1
    for prompt in "400", "413", "Bad request":
        post(auditor, prompt)
    found = eventually(lambda: not (p := auditor.provider("acme"))["pending"] and p)
    assert found["reasons"] == {"malformed_response": 2}
    assert found["skipped"] == {"validator_refused": 1}
    assert validators_of(auditor)[stand_in.url]["troubles"] == {"refused": 1}
    listing = auditor.get("/answers?provider=acme&verdict=refused").text
    (path,) = re.findall(r"/answers/\w+", listing)
    page = auditor.get(path).text
    assert "Bad request" in page and "No such role" in page and stand_in.url in page
    assert path in auditor.get("/providers/acme").text


def test_another_validator_takes_over_and_is_recorded(watch, stand_in):
    stand_in.fails = lambda _: excuse("self_check_failed")
    with troubled() as second:
        auditor = watch("--validator", second.url)
        for index in range(4):
            post(auditor, str(index))
        assert auditor.checked("acme", 4)["honest"] == 4
    health = validators_of(auditor)
    assert health[stand_in.url]["trouble"] == "self_check_failed"
    assert [health[each.url]["verdicts"] for each in (stand_in, second)] == [0, 4]
    listing = auditor.get("/answers?provider=acme&verdict=honest").text
    assert second.url in auditor.get(re.findall(r"/answers/\w+", listing)[0]).text


class Market:
    """A gateway that only queues, in front of providers whose verdicts a test sets."""

    def __init__(self, auditor):
        self.auditor, self.counts = auditor, {}

    def judge(self, validator, name, verdict):
        validator.verdict = verdict
        self.counts[name] = count = self.counts.get(name, 0) + 1
        post(self.auditor, f"Question {count}", name)
        return self.auditor.checked(name, count)

    def clear(self, validator, name):
        return [self.judge(validator, name, CLEAN) for _ in range(ENOUGH)][-1]


@pytest.fixture
def market(stand_in, tmp_path, db_url):
    options = "--db", db_url, *EVERY_ANSWER, "--webhook", f"{stand_in.url}/hook"
    with Auditor(tmp_path, "serve", *providers(stand_in, *"abcd"), *options) as auditor:
        market = Market(auditor)
        market.worker = lambda validator: Auditor(
            tmp_path, "work", "--db", db_url, "--validator", validator.url
        )
        yield market


def test_the_wrong_validator_is_doubted_and_then_replaced(market, stand_in):
    auditor, wrong = market.auditor, stand_in
    with troubled() as right:
        with market.worker(right):
            assert market.judge(right, "d", DAMNING)["state"] == "fraud"
        with market.worker(wrong):
            market.judge(wrong, "a", ACCUSING)
            market.judge(wrong, "b", DAMNING)
            market.judge(wrong, "a", DAMNING)
            market.judge(wrong, "c", DAMNING | {"reason": "replay_mismatch"})
            market.judge(wrong, "d", DAMNING)
        # The proof against c is exact, and d was convicted by the other validator.
        doubted = {"a": "suspect", "b": "suspect", "c": "fraud", "d": "fraud"}
        assert states(auditor) == doubted
        why = auditor.provider("a")["why"]
        assert wrong.url in why and "may be the one at fault" in why
        assert "may be the one at fault" in auditor.get("/").text
        health = validators_of(auditor)
        assert [health[each.url]["doubted"] for each in (wrong, right)] == [True, False]
        metrics = metrics_of(auditor)
        assert metrics["validator_doubted", wrong.url] == 1
        assert metrics["state", "a", "suspect"] == 1

        def told(name):
            return [n["state"] for n in stand_in.notices if n["provider"] == name]

        eventually(lambda: told("a") == told("b") == ["suspect"])

        with market.worker(right):
            found = market.clear(right, "a")
            assert (found["state"], found["honest"], found["fraud"]) == ("ok", 5, 1)
            assert market.judge(right, "b", DAMNING)["state"] == "fraud"
            assert market.judge(right, "c", CLEAN)["state"] == "fraud"
            assert market.judge(right, "d", CLEAN)["state"] == "fraud"
        with market.worker(wrong):
            found = market.judge(wrong, "a", DAMNING)
            assert (found["state"], found["fraud"]) == ("ok", 2)


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_one_provider_that_is_ok_lifts_the_doubt(market, stand_in):
    with market.worker(stand_in):
        market.judge(stand_in, "a", ACCUSING)
        for name in "ba":
            market.judge(stand_in, name, DAMNING)
        market.judge(stand_in, "d", {})  # Too little to say anything.
        assert states(market.auditor)["a"] == "suspect"
        market.clear(stand_in, "c")
    expected = {"a": "fraud", "b": "fraud", "c": "ok", "d": "unchecked"}
    assert states(market.auditor) == expected


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_a_second_cheat_does_not_free_the_first(market, stand_in):
    with market.worker(stand_in):
        assert market.judge(stand_in, "a", DAMNING)["state"] == "fraud"
        assert market.judge(stand_in, "b", DAMNING)["state"] == "suspect"
    assert states(market.auditor)["a"] == "fraud"


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_another_model_at_the_same_address_judges_old_prompts_anew(market, stand_in):
    auditor = market.auditor
    with market.worker(stand_in):
        stand_in.verdict = ACCUSING
        for name in "ab":
            post(auditor, name=name, temperature=0)
            auditor.checked(name, 1)
        assert validators_of(auditor)[stand_in.url]["disagrees_with"] == ["a", "b"]
        stand_in.fails = lambda _: error(503)
        post(auditor, name="a", temperature=0)
        eventually(lambda: auditor.provider("a")["waiting"])
        stand_in.profile, stand_in.verdict = "cd" * 32, CLEAN
        stand_in.fails = lambda _: None
        assert auditor.checked("a", 2)["state"] == "unchecked"
        market.counts["a"] = 2
        assert market.clear(stand_in, "a")["state"] == "ok"
    assert not validators_of(auditor)[stand_in.url]["doubted"]
    assert auditor.provider("b")["state"] == "suspect"
