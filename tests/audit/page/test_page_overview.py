# SPDX-License-Identifier: Apache-2.0
"""The first screen in each state, and how it keeps itself current."""

import time
import zipfile

import numpy as np
import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from tests.support.browser import NARROW, follow
from tests.support.ledgers import MODELS, SWAPPED, UNDECIDED, VALIDATOR, scored
from vllm_audit.standing.error_history import ErrorHistory, Point
from vllm_audit.store import standings
from vllm_audit.store.health import FailedTry, list_validators, note_failed_tries
from vllm_audit.store.reference_budget import add_tokens
from vllm_audit.store.webhook_outbox import announce_changes
from vllm_audit.web import odds
from vllm_verify.evidence.error_meter import ErrorMeter, Estimate
from vllm_verify.evidence.error_sizes import SIZES, packed

EXACT = {"verdict": "fraud", "reason": "replay_mismatch", "fault": "executor"}
ADDRESS = {"url": "http://127.0.0.1:9/v1"}


def answers(page):
    parts = "h1", "#sure p", "#working p", "#next p"
    return [" ".join(page.inner_text(part).split()) for part in parts]


@pytest.mark.parametrize(
    ("state", "results", "claim", "sureness", "step"),
    [
        ("ok", [scored()] * 4, "No sign of cheating.", "1,000 to 1", "Nothing needs"),
        (
            "unchecked",
            [scored(-0.1)],
            "No sign of cheating, but bargain needs more checking.",
            "more tokens to tell",
            "Send about",
        ),
        (
            "suspect",
            [scored(2), scored(3)],
            "bargain may be cheating.",
            "one time in 5,000. Proof takes one in a million.",
            "Probe it",
        ),
        ("unverifiable", [UNDECIDED] * 8, "bargain cannot be checked.", "Unk", "Ask"),
        ("fraud", [SWAPPED], "bargain is cheating.", "time in a million", "Stop"),
        ("fraud", [EXACT], "bargain is cheating.", "Proved.", "Stop"),
    ],
)
def test_the_first_screen_answers_four_questions(
    site, page, look, state, results, claim, sureness, step
):
    site.clear("acme")
    for result in results:
        site.add("bargain", result)
    page.goto(site.url)
    said = answers(page)
    assert said[0] == claim and sureness in said[1] and step in said[3]
    assert said[2].startswith("Yes. It last checked an answer")
    look(f"overview-{state}")
    page.set_viewport_size(NARROW)
    expect(page.locator("#next")).to_be_in_viewport(ratio=1)
    follow(page.locator(".who a", has_text="bargain"))
    assert page.inner_text("h1 .state") == state
    assert sureness in look(f"provider-{state}")


def test_it_says_when_the_auditor_is_not_working(open_site, page, look):
    def working():
        page.evaluate("refresh()")
        return " ".join(answers(page)[2:])

    site = open_site()
    page.goto(site.url)
    assert "No provider is set up." in look("overview-empty")
    assert working().startswith("No. No validator is at work")

    reference = ADDRESS | {"daily_budget": 10}
    site = open_site(providers={"acme": ADDRESS}, references=[reference], max_pending=2)
    list_validators(site.db, [VALIDATOR])
    page.goto(site.url)
    assert answers(page)[0] == "It is too early to say."
    assert working().startswith("Not tried yet.")
    site.clear("acme")
    site.add("acme", None)
    assert "and 1 is waiting" in working()
    site.add("acme", None)
    assert working().startswith("Not fully. The queue is full")
    add_tokens(site.db, ADDRESS["url"], 10)
    assert "budget" in working()
    note_failed_tries(site.db, [FailedTry(VALIDATOR, "unreachable", "")])
    said = working()
    assert said.startswith(f"No. The validator {VALIDATOR} cannot be reached.")
    assert answers(page)[0] == "No sign of cheating so far, but checks have stopped."
    assert "Start the validator" in said and "failing" in look("overview-broken")


def test_a_validator_that_accuses_everyone_is_doubted(site, page, look):
    for result in scored(5), SWAPPED:
        for name in "acme", "bargain", "cheap":
            site.add(name, result)
    page.goto(site.url)
    claim, sureness, working, step = answers(page)
    assert claim == "3 providers may be cheating." and "itself be wrong" in sureness
    assert working.startswith("Not fully.") and "weights" in step
    assert "doubted" in look("overview-doubted")


def test_it_says_what_is_done_about_a_fraud(open_site, page, look):
    acting = {"bargain": {"fallback": "acme"}, "cheap": {"block": True}}
    names = "acme", "bargain", "cheap"
    site = open_site(providers={n: ADDRESS | acting.get(n, {}) for n in names})
    site.clear("acme")
    site.add("bargain", SWAPPED)
    site.add("cheap", EXACT)
    page.goto(site.url)
    text = look("overview-acting")
    assert "Its requests go to acme." in text and "Its requests are refused" in text
    assert "gets no more requests" in answers(page)[3] and "Stop" not in text
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the evidence").first.click()
    assert zipfile.is_zipfile(download.value.path())

    site.add("unguarded", EXACT)
    page.evaluate("refresh()")
    assert answers(page)[3].endswith("More on unguarded")
    page.get_by_text("Start afresh").first.click()
    page.get_by_label("Why").first.fill(" ")
    follow(page.get_by_role("button", name="Dismiss", exact=True))
    assert "Nothing was done Say why" in look("action-refused")


def test_each_model_stands_apart(open_site, db_url, page, look):
    site, now = open_site(db_url), time.time()
    site.clear("acme", model="fine", at=now - 3 * 3600)
    site.clear("acme", model="stale", at=now - 30 * 86400)
    site.add("acme", UNDECIDED, model="hidden", at=now - 2 * 86400)
    site.add("acme", EXACT, model="swapped", at=now - 5 * 3600)
    site.clear("other", model="swapped")
    page.goto(site.url)
    rows = page.locator('.provider[data-key="acme"] .models li').all_inner_texts()
    assert [" ".join(row.split()) for row in rows] == [
        "swapped answers failed · checked 5 hours ago",
        "hidden too little checked · checked 2 days ago",
        "stale too little checked · checked 30 days ago",
        "fine fits · checked 3 hours ago suspect 0.25 error 0.03 (0.00 to 0.06)",
    ]
    assert "swapped fits" in look()


def compared(name, evidence, context, control="sound"):
    bets = {"log10_evidence": {"tokens": evidence}, "log10_support": -evidence}
    entry = {"name": name, "log10_evidence": evidence, "control": control}
    return entry | {"counts": True, "passages": [{"context": context, **bets}]}


@pytest.mark.parametrize(
    ("control", "claim"), [("sound", "is cheating."), ("none", "may be cheating.")]
)
def test_it_names_the_substitute(site, page, look, control, claim):
    site.add("acme", scored(lineup=[compared("int4", -7, "a")]))
    lineup = [
        compared("<i>small", -4, "b"),
        compared("int4", 9.5, "c", control),
        {"name": "gone", "problem": "It cannot be reached."},
    ]
    answer_id = site.add("bargain", scored(lineup=lineup))
    page.goto(site.url)
    text = look(f"overview-lineup-{control}")
    assert answers(page)[0] == f"bargain {claim}"
    assert "resemble int4, and not the model" in page.inner_text("#resembles")
    assert ("Instruct swapped" in text) == (control == "sound")
    follow(page.get_by_text("More on"))
    text = look(f"provider-lineup-{control}")
    assert "int4 resembles it" in text and "<i>small ruled out" in text
    assert "gone not compared · It cannot be reached." in text
    assert ("has passed the same test" in text) == (control == "none")
    page.goto(f"{site.url}/answers/{answer_id}")
    text = look(f"answer-lineup-{control}")
    assert "It passed, but is nearer to a cheaper model." in text
    assert "int4 nearer to it · The odds are 3 billion to 1." in text
    assert "<i>small nearer to the real model" in text


def test_an_error_stands_beside_the_others_and_over_time(site, page, look):
    def around(nats):
        return Estimate(nats, round(0.9 * nats, 3), round(1.1 * nats, 3))

    def measuring(nats):
        meter = ErrorMeter()
        for _ in range(12):
            meter.add(packed(-20 * np.log(SIZES / nats) ** 2), 64, time.time())
        return meter

    sizes = {f"peer-{n}": 0.1 + n / 100 for n in range(10)} | {"bargain": 0.6}
    for name, nats in sizes.items():
        site.add(name, scored())
        rising = enumerate([0.12, 0.14, 0.13, 0.4, 0.58, nats])
        history = [Point(time.time() - 3600 * (6 - n), *around(e)) for n, e in rising]
        with site.changing(name) as standing:
            standing.ledger.models[MODELS[0]].meters = {"greedy": measuring(nats)}
            standing.errors[MODELS[0]] = ErrorHistory(
                model="llama", history=history if name == "bargain" else []
            )
    announce_changes(site.db)
    page.goto(site.url)
    text = look("overview-errors")
    assert answers(page)[0] == "bargain may be cheating."
    assert "error 0.60 (" in text and text.count("in doubt") == 1
    assert "that are ok is 0.1" in page.inner_text('[data-key="bargain"]')
    follow(page.get_by_text("More on"))
    assert "too large" in look("provider-errors")
    names = page.locator(".bars .name").all_inner_texts()
    assert [names[0], *names[-2:]] == ["peer-0", "peer-9", "bargain"]
    marks = [mark.bounding_box()["x"] for mark in page.locator(".mark").all()]
    assert marks == sorted(set(marks)) and len(marks) == 9
    points = page.get_attribute(".errors polyline", "points").split()
    assert (points[0], points[-1]) == ("0.0,87.1", "100.0,35.4")


def test_it_keeps_current_and_keeps_what_is_being_typed(site, page):
    site.clear("acme")
    site.add("bargain", scored(5))
    site.add("cheap", scored(5))
    page.clock.install()
    page.goto(site.url)
    row = page.locator('.provider[data-key="cheap"]')
    row.get_by_text("Start afresh").click()
    row.get_by_label("Why").fill("A mistke")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")

    site.add("cheap", SWAPPED)
    site.add("early", EXACT)
    page.clock.fast_forward(6000)
    expect(page.locator("h1")).to_have_text("cheap and early are cheating.", timeout=0)
    names = page.locator(".who h3").all_inner_texts()
    assert names == ["cheap", "early", "bargain", "acme"]
    page.keyboard.type("a")
    assert row.get_by_label("Why").input_value() == "A mistake"
    updated = page.evaluate("document.querySelector('main').textContent")

    with page.context.browser.new_page() as fresh:
        fresh.goto(site.url)
        assert fresh.evaluate("document.querySelector('main').textContent") == updated
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert "Dismissed 1 time" in row.inner_text()
    assert "answers failed" not in row.inner_text()


def test_a_page_that_is_not_current_says_so(site, page, look, monkeypatch):
    def fail(*_):
        raise sa.exc.TimeoutError

    site.clear("acme")
    page.goto(site.url)
    alert = page.get_by_role("alert")
    with monkeypatch.context() as patch:
        patch.setattr(standings, "overview", fail)
        page.evaluate("check()")
        assert "its database is down" in alert.inner_text()
        look("overview-stale")
        assert page.reload().status == 503 and "The database is down." in look()
    page.evaluate("check()")
    assert not alert.inner_text() and "No sign of cheating." in look()
    page.context.set_offline(True)
    page.evaluate("check()")
    assert "it does not answer" in alert.inner_text()


def test_the_keyboard_reaches_a_term_and_an_answer(site, page):
    def tab_to(text):
        for _ in range(40):
            page.keyboard.press("Tab")
            if text in page.evaluate("document.activeElement.innerText"):
                expect(page.locator(":focus")).to_have_css("outline-style", "solid")
                return
        raise AssertionError(text)

    def go(text):
        tab_to(text)
        with page.expect_navigation():
            page.keyboard.press("Enter")

    site.add("acme", scored())
    site.add("bargain", scored(), model=MODELS[1])
    failed = site.add("bargain", SWAPPED)
    page.goto(site.url)
    tab_to("policy")
    page.keyboard.press("Enter")
    meaning = page.get_by_text("How much rounding noise")
    expect(meaning).to_be_in_viewport(ratio=1)
    page.keyboard.press("Escape")
    expect(meaning).to_be_hidden()
    go("More on bargain")
    go("failed its check")
    go("Why are there tides?")
    assert page.url.endswith(failed)


@pytest.mark.parametrize(
    ("log10", "words"),
    [
        (1, "10"),
        (2.99, "900"),
        (5.999, "900,000"),
        (6, "a million"),
        (7.5, "30 million"),
        (150, "a trillion"),
        (float("inf"), "a trillion"),
    ],
)
def test_odds_never_claim_more_than_the_evidence(log10, words):
    assert odds.number(log10) == words
