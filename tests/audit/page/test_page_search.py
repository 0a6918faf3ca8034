# SPDX-License-Identifier: Apache-2.0
"""Filters and search, on both databases."""

import html
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
import requests
import sqlalchemy as sa

from tests.support.browser import follow
from tests.support.ledgers import (
    MODELS,
    SWAPPED,
    UNDECIDED,
    chat_response,
    id_of,
    scored,
)
from vllm_audit.config.settings import Config
from vllm_audit.store import listing
from vllm_audit.store.retention import Retention
from vllm_audit.store.search_index import index_new_answers

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()


def found(site, **query):
    """The ids on each page of the list."""
    reply, pages = requests.get(f"{site.url}/answers", params=query), []
    while True:
        assert reply.ok, reply.text
        pages.append(re.findall(r'href="/answers/(\w+)', reply.text))
        if not (older := re.search(r'href="([^"]+)">Older', reply.text)):
            return pages
        reply = requests.get(site.url + html.unescape(older[1]))


def test_filters_and_search(open_site, db_url):
    site = open_site(db_url)
    event = 'data: {"id": "chatcmpl-77", "choices": [{"delta": {"content": "%s"}}]}\n\n'
    stream = event % "Kanga" + event % "roos hop."
    a = site.add("acme", scored(), "Is Straße 100% wet?", at=NOON)
    b = site.add("acme", SWAPPED, "潮汐是什么", stream, at=NOON + 60, model=MODELS[1])
    c = site.add("other", UNDECIDED, "It's a_b\\ wet\x00", at=NOON + 120)
    d = site.add("other", None, response=chat_response("1005 aXb"), at=NOON + 180)
    for query, expected in [
        ({"q": ""}, [d, c, b, a]),
        ({"provider": "acme"}, [b, a]),
        ({"provider": "acme", "verdict": "honest", "before": 2}, [a]),
        ({"provider": "acme", "verdict": "fraud", "before": 2}, []),
        ({"verdict": "waiting", "model": MODELS[0], "provider": "other"}, [d]),
        ({"model": MODELS[1]}, [b]),
        ({"since": "2026-03-01T12:01", "until": "2026-03-01T12:03"}, [c, b]),
        ({"since": "2026-03-01T13:02+01:00"}, [d, c]),
        ({"q": "WET"}, [c, a]),
        ({"q": "wet strasse"}, [a]),
        ({"q": "wet", "verdict": "inconclusive"}, [c]),
        ({"q": "wet", "provider": "acme", "model": MODELS[0]}, [a]),
        ({"q": "wet", "until": "2026-03-01T12:01"}, [a]),
        ({"q": "100%"}, [a]),
        ({"q": "a_b"}, [c]),
        ({"q": "it's \\"}, [c]),
        ({"q": "是什"}, [b]),
        ({"q": "kangaroos"}, [b]),
        ({"q": "chatcmpl-77"}, [b]),
        ({"q": b[::-1]}, [b]),
        ({"q": f" {c[:8].upper()} "}, [c]),
        ({"q": c, "provider": "acme"}, []),
        ({"q": "choices"}, []),
    ]:
        assert found(site, **query) == [expected], query

    Retention(Config(keep_honest_hours=0), site.db).apply()
    assert found(site, q="wet") == [[c]] and found(site, q=a) == [[a]]
    assert "Straße" not in requests.get(f"{site.url}/answers?provider=acme").text


def test_a_wrong_filter_is_named(site, page):
    for name, value in {
        "verdict": "good",
        "since": "yesterday",
        "until": "0001-01-01T00:00+05:00",
        "before": "9" * 30,
        "older": "nan",
        "model": "%00",
    }.items():
        path = f"{site.url}/answers?{name}={value}"
        reply = requests.get(path)
        assert reply.status_code == 400 and name in reply.json()["error"]["message"]
    assert page.goto(path).status == 400 and "model" in page.inner_text("main p")


def test_pages_miss_nothing_and_repeat_nothing(open_site, db_url, monkeypatch):
    site = open_site(db_url)
    site.fill(providers=2, verdicts=250, texts=250)
    with site.db.writing() as tx:  # As in a log whose times are whole days.
        for table in "answers", "search":
            tx.exec_driver_sql(
                f"UPDATE {table} SET created_at = CASE WHEN id LIKE '%%ffff' "
                "THEN 9 ELSE 1 END"
            )
    ids = [id_of(number) for number in range(250, 0, -1)]
    pages = [ids[:100], ids[100:200], ids[200:]]
    assert found(site, since="1970-01-01T00:00:05") == found(site, q="order") == pages
    monkeypatch.setattr(listing, "TEXTS_A_SEARCH", 90)
    assert found(site, q="order") == [ids[:90], ids[90:180], ids[180:]]
    assert found(site, q="order-3.") == [[], [], [id_of(3)]]


def test_no_list_reads_more_as_the_verdicts_grow(open_site, tmp_path):
    """By the steps of SQLite's virtual machine, which are the same in every run."""

    def steps(verdicts):
        site, counts = open_site(f"sqlite:///{tmp_path}/{verdicts}.db"), []
        site.fill(providers=2, verdicts=verdicts, texts=200)
        sa.event.listen(
            site.db._engine,
            "checkout",
            lambda own, *_: own.set_progress_handler(lambda: counts.append(1), 100),
        )
        assert requests.get(site.url).ok
        for query in (
            {"q": "order", "provider": "provider-1", "verdict": "honest"},
            {"q": id_of(7), "provider": "provider-1", "verdict": "honest"},
            {"provider": "provider-1", "verdict": "honest", "model": "other"},
            {"model": "other"},
            {"provider": "provider-1", "verdict": "honest", "before": 10**9},
            {"provider": "provider-1"},
            {"until": "2001-01-01T00:00"},
        ):
            assert requests.get(f"{site.url}/answers", params=query).ok
        return len(counts)

    assert steps(20_000) < 1.2 * steps(1000)


def test_a_released_database_becomes_searchable(open_site, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "fixtures/6df788a.db", tmp_path / "page.db")
    site = open_site()
    (every,) = found(site, q="")
    assert "still being read" in requests.get(f"{site.url}/answers?q=e").text
    while index_new_answers(site.db):
        pass
    (model,) = {row.model_name for row in listing.last_verdicts(site.db)}
    assert "SmolLM2" in model and every
    assert found(site, q="e") == found(site, model=model) == [every]


@pytest.mark.parametrize(
    "verdicts", [5000, pytest.param(1_000_000, marks=pytest.mark.slow)]
)
def test_fifty_providers(open_site, db_url, page, look, verdicts):
    def ids():
        return page.eval_on_selector_all(
            ".answers li", "all => all.map(e => e.dataset.key)"
        )

    def find():
        with page.expect_navigation():
            page.get_by_label("Words or an id").press("Enter")

    site = open_site(db_url)
    site.fill(providers=50, verdicts=verdicts, texts=3000)
    site.add("provider-7", SWAPPED, at=2.0)
    page.goto(site.url)
    assert page.inner_text("h1").strip() == "provider-7 is cheating."
    assert page.locator(".provider").count() == 50
    assert page.locator(".models li").count() == 100
    assert f"49 {'ok' if verdicts < 86400 else 'unchecked'}" in look("fifty")
    follow(page.locator(".who a", has_text="provider-49"))
    assert f"{verdicts // 50 + 2:,} honest" in look() and ids()[0] == id_of(49)

    follow(page.get_by_role("link", name="Answers", exact=True))
    assert ids() == [id_of(number) for number in range(1, 101)]
    look("answers")
    page.get_by_label("Verdict").select_option("fraud")
    page.get_by_label("Provider").select_option("provider-9")
    find()
    assert ids() == [id_of(n) for n in range(1009, verdicts, 1009 * 50)]
    follow(page.get_by_role("link", name="Clear"))
    page.get_by_label("Words or an id").fill("order-2018.")
    page.get_by_label("Model").select_option(MODELS[0])
    page.evaluate("refresh()")
    find()
    assert ids() == [id_of(2018)]
    follow(page.get_by_role("link", name="Clear"))
    page.get_by_label("Words or an id").fill(id_of(verdicts)[:12])
    find()
    follow(page.locator(".answers a"))
    assert "Its text has expired" in look()
