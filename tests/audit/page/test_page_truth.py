# SPDX-License-Identifier: Apache-2.0
"""The page says what is so: of the reference, of a provider and of an answer."""

import asyncio
import re
from contextlib import contextmanager

import pytest
import requests
from aiohttp import web

from tests.audit.bundles import text_of
from tests.audit.troubled import error
from tests.support.ledgers import SWAPPED, VALIDATOR, chat_response, scored
from tests.support.stand_ins import serving
from tests.support.toy_chats import MODEL, ToyChat, chat_app
from tests.support.toy_models import ToyEngine, judged, toy_request
from tests.support.watching import Watched
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.checking import pings
from vllm_audit.checking.local_validator import LocalValidator
from vllm_audit.checking.validators import Validators
from vllm_audit.store import standings
from vllm_audit.store.health import FailedTry, list_validators, note_failed_tries
from vllm_audit.store.queue import Queue
from vllm_audit.store.reference_budget import add_tokens
from vllm_audit.store.search_index import index_new_answers
from vllm_verify.client import new_session
from vllm_verify.judging.token_texts import in_whole_characters
from vllm_verify.wire.routes import Route

ACME = {"acme": {"url": "https://acme.example/v1"}}
GREEDY = toy_request(1, model=MODEL, temperature=0, max_tokens=8)


def read(site, path="/"):
    return text_of(requests.get(site.url + path).text)


def show(site, name, watched):
    for result in watched.results:
        site.add(name, result.model_dump())
    with site.changing(name) as standing:
        for field, value in watched.standing:
            setattr(standing, field, value)


@contextmanager
def reference_that(trouble):
    async def hang(_):
        await asyncio.sleep(60)

    async def refuse(_):
        return error(trouble)

    app = chat_app({"real": ToyChat()})
    if trouble not in ("is dead", "works"):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", hang if trouble == "hangs" else refuse)
    with serving(app) as url:
        if trouble != "is dead":
            yield f"{url}/real/v1"
    if trouble == "is dead":
        yield f"{url}/real/v1"


def with_judge(site, step):
    async def work():
        async with new_session() as http:
            local = LocalValidator(http, site.config.references, site.db)
            validators = Validators([local])
            list_validators(site.db, validators.addresses)
            own = site.config, site.db, http, validators, local.address
            await step(validators, lambda: pings.ping(*own))

    asyncio.run(work())


SAMPLE = AuditedAnswer("acme", Route.CHAT, GREEDY, ToyChat().answer(GREEDY), "any")


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("is dead", "No. The reference {} cannot be reached."),
        ("hangs", "No. The reference {} takes too long to answer."),
        (401, "No. The reference {} refuses the key."),
        (404, "Yes."),
    ],
)
def test_a_reference_is_watched_while_nothing_waits(
    open_site, monkeypatch, trouble, said
):
    monkeypatch.setattr(pings, "_REPLY_SECONDS", 0.2 if trouble == "hangs" else 60)
    with reference_that(trouble) as url:
        site = open_site(providers=ACME, references=[{"url": url}])
        site.clear("acme")
        with site.db.writing() as tx:  # As after a restart, with only this one in use.
            tx.exec_driver_sql(
                "UPDATE validators SET health = json_set(health, '$.listed_at', "
                "json_extract(health, '$.listed_at') - 999)"
            )
        with_judge(site, lambda _, ping: ping())
    assert f"Is the auditor working? {said.format(url[:-3])}" in read(site)


def test_a_reference_that_lists_its_models_and_then_hangs(open_site, monkeypatch):
    async def step(validators, ping):
        owed = asyncio.create_task(validators.validate(SAMPLE))
        await asyncio.sleep(0)
        monkeypatch.setattr(pings, "_SILENT_SECONDS", 0)
        await ping()
        assert "No. The reference" in (said := await asyncio.to_thread(read, site))
        assert "takes too long" in said
        owed.cancel()

    async def hang(_):
        await asyncio.sleep(60)

    app = web.Application()
    app.router.add_post("/{path:.*}", hang)
    with serving(app) as url:
        site = open_site(providers=ACME, references=[{"url": url, "model": MODEL}])
        with_judge(site, step)


@pytest.mark.parametrize(
    ("trouble", "cause", "step"),
    [
        ("is dead", "cannot be reached", "Start the reference"),
        (503, "is busy", "more capacity"),
        ("hangs", "takes too long", "Read the reference's log"),
        ("works", "too little of today's budget", "Raise its `daily_budget`"),
    ],
)
def test_each_trouble_of_a_reference_has_its_own_words(open_site, trouble, cause, step):
    async def fail(validators, _):
        attempt = await validators.validate(SAMPLE)
        note_failed_tries(site.db, attempt.failures)
        queue.postpone(queue.claim(), 9, attempt.obstacle.cause)

    with reference_that(trouble) as url:
        own = {
            "url": url,
            "daily_budget": 1300,
            "timeout": 0.2 if trouble == "hangs" else 60,
        }
        site = open_site(providers=ACME, references=[own])
        add_tokens(site.db, url, 1295)
        (queue := Queue(site.db)).put("a" * 32, SAMPLE)
        with_judge(site, fail)
    (found,) = standings.summaries(site.db, ())
    assert re.match(f"The reference .*{cause}", found.why) and step in found.next_step
    assert re.search(rf"working\? No\. The reference [^?]*{cause}", read(site))


def test_one_unknown_model_is_named_and_stops_nothing(site):
    site.clear("acme")
    for _ in range(8):
        site.add("acme", None, model="lama-8b")
        (queue := Queue(site.db)).postpone(queue.claim(), 60, "unknown_model")
    note_failed_tries(site.db, [FailedTry(VALIDATOR, "unknown_model", "")])
    text = read(site)
    assert "Not fully." in text and "serve the model lama-8b, with 8 answers" in text
    assert "checks have stopped" not in text


def test_a_swap_leads_with_its_error_and_a_step_that_settles_it(site):
    show(site, "acme", Watched().send(ToyEngine(), 8, temperature=0))
    show(
        site,
        "bargain",
        Watched().send(ToyEngine(0.6), 12, temperature=0, max_tokens=24),
    )
    text = text_of(html := requests.get(site.url).text)
    assert "--suspect NAME=URL" in text and "--precision" not in text
    assert html.count('class="error-picture"') == 2
    own = text_of(html.partition('data-key="acme"')[2])
    assert "on its greedy tokens in 8 answers" in own and "usual error" not in own

    text = text_of(html := requests.get(f"{site.url}/providers/bargain").text)
    assert text.index("too large") < text.index("Its models")
    assert "Evidence of cheating" not in text and 'class="honest"' not in html


def test_a_provider_that_is_not_cleared_is_no_peer(site):
    show(site, "acme", Watched().send(ToyEngine(), 8, temperature=0))
    show(
        site,
        "bargain",
        Watched().send(ToyEngine(0.25), 4, temperature=0, max_tokens=99),
    )
    acme, bargain = standings.summaries(site.db, ["acme", "bargain"])
    assert bargain.state == "unchecked" and bargain.standing.models[""].error
    assert acme.peers_error("") is None and bargain.peers_error("")


def test_no_estimate_is_given_that_will_not_come_true(site):
    watched = Watched().send(ToyEngine(0.5, sampler=None), 12, temperature=0.7)
    show(site, "acme", watched)
    (found,) = requests.get(f"{site.url}/api/providers").json()["providers"]
    assert (found["state"], found["tokens_needed"]) == ("unchecked", None)
    text = read(site)
    assert (
        "has not reached ok" in text and "Probe it" in text and "more token" not in text
    )


def test_after_a_dismissal(site):
    for result in scored(), scored(), SWAPPED:
        site.add("acme", result)
    form = {"provider": "acme", "ledger": 1, "note": "Put right"}
    for _ in range(2):
        reply = requests.post(f"{site.url}/actions/dismiss", form)
        assert reply.ok and "Dismissed 1 time" in reply.text
    assert re.search(
        r"dismissed at [-\d :]+UTC, and nothing has been checked since", reply.text
    )
    site.add("acme", scored())
    html = requests.get(f"{site.url}/providers/acme").text
    counts = re.findall(r'href="(/answers\?[^"]*verdict[^"]*)"><b>(\d+)', html)
    assert [count for _, count in counts] == ["1", "0", "0", "0"]
    for link, count in counts:
        listed = requests.get(site.url + link.replace("&amp;", "&")).text
        assert listed.count("<li ") == int(count)


def test_a_provider_that_is_gone_or_failing(open_site):
    before = open_site()
    before.clear("acme")
    before.add("bargain", SWAPPED)
    site = open_site(providers=ACME)
    text = read(site)
    assert (
        "No sign of cheating. bargain was found to be fraud, but is not among" in text
    )
    assert "Nothing needs doing" in text

    with site.db.writing() as tx:
        counts = {("acme", "provider_error"): 64, ("acme", standings.ANSWERS): 2}
        standings.add_counts(site.db, tx, counts)
    text = read(site)
    assert "acme is failing" in text and "all got an error" in text
    assert "Nothing needs doing" not in text
    before.add("acme", scored())
    assert "failing" not in read(site)


def test_the_bill_of_two_choices_counts_once(site):
    request = toy_request(1, temperature=0, max_tokens=16)
    response = ToyEngine().answer(request)
    response["choices"] = [response["choices"][0] | {"index": n} for n in range(2)]
    response["usage"]["completion_tokens"] = 52
    result = judged({"request": (request := request | {"n": 2}), "response": response})
    answer = site.add("acme", result.model_dump(), request=request, response=response)
    for choice in range(2):
        text = read(site, f"/answers/{answer}?choice={choice}")
        assert "It billed 52 output tokens for 32." in text and "billed 36" not in text
    (found,) = standings.summaries(site.db, ())
    assert [each.size for each in found.findings if each.kind == "billing"] == [20]


def test_only_the_change_is_marked(site):
    tokens = "The moon 🌙 pulls the sea. 月亮牵引着大海。" + " It does." * 400
    said = tokens.replace("pulls", "pushes").replace("牵引", "推动")
    result = {"reason": "text_differs", "expected_text": tokens}
    answer = site.add("acme", result, response=chat_response(said))
    html = requests.get(f"{site.url}/answers/{answer}").text
    assert re.findall("<mark>(.*?)</mark>", html) == ["pulls", "牵引", "pushes", "推动"]


def test_the_real_models_word_stands_beside_the_one_that_came(site):
    pieces = ["I", " like", " \ufffd", "\ufffd", "\ufffd", " a lot"]
    result = scored(3)
    result["distance"]["positions"] = {
        "text": in_whole_characters(pieces, "I like 🍎 a lot"),
        "expected": [None, " love", None, " pears", None, None],
        "least_error": [0, 0.4, 0, 2.5, 0, 0],
    }
    text = read(site, f"/answers/{site.add('acme', result)}")
    assert "I like 🍎 pears 2.50 nats I like love 0.40 nats" in text
    assert "\ufffd" not in text


def test_a_headline_says_what_was_seen(site):
    def headline(result):
        html = requests.get(f"{site.url}/answers/{site.add('acme', result)}").text
        assert not re.search(
            r"\b(draws|mae|pooled|draw_gap)\b",
            html.split("<main")[1].replace("two draws", ""),
        )
        return text_of(re.search("<h1>.*</h1>", html, re.S)[0])

    image = {"reason": "limit_exceeded", "detail": "A reference cannot score an image."}
    assert headline(image) == "It is beyond what the validator can score."
    request = toy_request(1, temperature=0)
    response = ToyEngine(1.2, logprobs="own").answer(request) | {"usage": None}
    result = judged({"request": request, "response": response})
    assert result.reason == "prompt_differs"
    assert headline(result.model_dump()).startswith("It fits the real model badly")


def test_an_answer_is_found_by_any_of_its_ids(site):
    site.add("acme", scored(), "Another")
    own = AuditedAnswer(
        *("acme", Route.CHAT, toy_request(7), chat_response("The tide turns."), "any"),
        request_id="req_Ab12",
    )
    Queue(site.db).put(answer := "1a2b3c4d" + "e" * 24, own)
    index_new_answers(site.db)
    for words in "req_Ab12", "1a2b3c4d", '"tide turns"', "“the tide”":
        html = requests.get(f"{site.url}/answers", {"q": words}).text
        assert re.findall(r'href="/answers/(\w+)', html) == [answer], words
    assert "Request id req_Ab12" in read(site, "/answers/1a2b3c4d")


def test_a_conversation_is_readable(site):
    def shown(request, response=None):
        answer = site.add("acme", None, request=request, response=response)
        return read(site, f"/answers/{answer}").partition("The record")[0]

    calls = [
        {"id": n, "function": {"name": "weather", "arguments": n}}
        for n in ("Ås", "Oslo")
    ]
    messages = [
        {"role": "user", "content": "One\r\nTwo"},
        {"role": "assistant", "content": None, "refusal": "Not that."},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "Oslo", "content": "Rain"},
        {"role": "tool", "tool_call_id": "Ås", "content": "Sun"},
    ]
    refusal = {"choices": [{"message": {"content": None, "refusal": "Nor this."}}]}
    text = shown({"messages": messages}, refusal)
    for words in "One Two", "It refuses Not that.", "It refuses Nor this.":
        assert words in text
    assert "result for Oslo Rain" in text and "result for Ås Sun" in text
    completion = {"choices": [{"text": "a time"}]}
    assert "User Once upon The answer" in shown({"prompt": ["Once upon"]}, completion)
    assert "(Token ids: 4, 5)" in shown({"prompt": [[4, 5]]}, completion)
