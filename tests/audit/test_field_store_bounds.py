# SPDX-License-Identifier: Apache-2.0
"""Storage keeps to its bounds, what is dropped is gone, and the counts agree."""

import random
import secrets
import sqlite3
from contextlib import closing
from statistics import median
from unittest.mock import Mock

import pytest
import sqlalchemy as sa

from tests.audit.asking import FRAUD, post
from tests.audit.troubled import rows
from tests.support.auditor import eventually
from tests.support.ledgers import scored, site
from vllm_audit.answers.audited import AuditedAnswer
from vllm_audit.config.settings import Config
from vllm_audit.standing.peers import Peers
from vllm_audit.standing.provider import Standing
from vllm_audit.store import listing
from vllm_audit.store.database import Database
from vllm_audit.store.doubted_validators import ValidatorId
from vllm_audit.store.queue import Queue
from vllm_audit.store.retention import Retention
from vllm_audit.store.standings import summaries
from vllm_verify.evidence.error_meter import Estimate
from vllm_verify.result import ValidationResponse

INCONCLUSIVE = {"verdict": "inconclusive", "reason": "missing_evidence"}
KEPT = "SELECT number FROM answers JOIN contents USING (id) ORDER BY number"


def judge(db, prompt, verdict, name="acme"):
    queue = Queue(db)
    request = {"prompt": prompt, "temperature": 0}
    queue.put(
        secrets.token_hex(), AuditedAnswer(name, "completions", request, prompt, "any")
    )
    distance = {"log10_evidence": -1, "counts": True}
    result = {"verdict": "honest", "distance": distance} | verdict
    queue.conclude(queue.claim(), ValidationResponse(**result), ValidatorId("v"))


def test_a_gateway_keeps_the_first_evidence_and_the_latest(
    watch, stand_in, tmp_path, db_url
):
    (tmp_path / "a.toml").write_text("keep_evidence = 4\nkeep_verdicts = 5")
    auditor = watch("--config", "a.toml", "--db", db_url)
    for number in range(1, 13):
        stand_in.verdict = {1: {}, 5: FRAUD}.get(number, INCONCLUSIVE)
        post(auditor, str(number))
        auditor.checked("acme", number)
    auditor.kill()
    auditor.start()
    eventually(lambda: rows(db_url, KEPT) == [(2,), (5,), (11,), (12,)], 30)
    ids = dict(rows(db_url, "SELECT number, id FROM answers"))
    assert sorted(ids) == [2, 5, 8, 9, 10, 11, 12]
    assert rows(db_url, "SELECT min(number) FROM seen") == [(8,)]
    assert auditor.provider("acme")["inconclusive"] == 10
    assert "keep_evidence" in auditor.get(f"/answers/{ids[8]}").text
    assert auditor.get("/").ok


def test_evidence_is_bounded_in_bytes_for_each_provider(db_url):
    with closing(Database(db_url)) as db:
        judge(db, secrets.token_hex(2**21), FRAUD, "huge")
        for _ in range(20):
            judge(db, secrets.token_hex(50_000), INCONCLUSIVE)
        Retention(Config(keep_evidence_mib=1), db).apply()
    query = (
        "SELECT provider, min(number), max(number), sum(length(sample) + "
        "length(result)) FROM answers JOIN contents USING (id) GROUP BY 1 ORDER BY 1"
    )
    acme, huge = rows(db_url, query)
    assert acme[:3] == ("acme", 1, 20) and 2**19 < acme[3] <= 2**20
    assert huge[:3] == ("huge", 1, 1)


def test_a_prompt_that_keeps_coming_is_never_new_again(db_url):
    with closing(Database(db_url)) as db:
        for index in range(10):
            judge(db, "The same", {})
            judge(db, str(index), {})
            Retention(Config(keep_verdicts=3), db).apply()
        (summary,) = summaries(db, ())
    assert summary.standing.ledger.distance.answers == 11
    assert rows(db_url, "SELECT min(number) FROM seen") == [(18,)]


def test_waiting_answers_are_bounded_in_bytes(watch, tmp_path):
    (tmp_path / "a.toml").write_text("max_pending_mib = 0.1\nconcurrency = 0")
    auditor = watch("--config", "a.toml")
    post(auditor, secrets.token_hex(2**17))
    eventually(lambda: post(auditor) and auditor.provider("acme")["skipped"], 30)
    assert auditor.provider("acme")["skipped"].keys() == {"queue_full"}


def test_a_dropped_prompt_is_in_none_of_sqlites_files(watch, tmp_path):
    auditor = watch()
    for size in 100, 50_000:  # Within a page, and over many.
        post(auditor, secrets.token_hex(size))
    auditor.checked("acme", 2)
    with closing(sqlite3.connect(tmp_path / "vllm-audit.db")) as database:
        stored = database.execute("SELECT sample, result FROM contents").fetchall()
    pieces = [
        blob[start : start + 24]
        for row in stored
        for blob in row
        for start in range(16, len(blob) - 24, 1000)
    ]

    def pieces_on_disk():
        data = b"".join(f.read_bytes() for f in tmp_path.glob("vllm-audit.db*"))
        return sum(piece in data for piece in pieces)

    assert pieces_on_disk() > 40
    watch("--keep-honest-hours", "0")  # The first still has the files open.
    eventually(lambda: not pieces_on_disk(), 30)


def test_the_counts_agree_after_a_kill(watch, db_url):
    auditor = watch("--db", db_url, "--concurrency", "0")
    for count in 5, 10:
        for _ in range(5):
            post(auditor)
        auditor.kill()
        auditor.start()
        found = auditor.provider("acme")
        assert (found["answers"], found["pending"]) == (count, count)


def statements_of(step):
    run = []

    def note(*args):
        run.append(args[2])

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        step()
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)
    return run


def test_a_cached_step_runs_again_only_after_a_write(db_url, monkeypatch):
    with site(db_url) as own, closing(Database(db_url)) as other:
        own.add("acme", scored())
        monkeypatch.setattr("vllm_audit.store.database.time", Mock(time=lambda: 0))
        read = other.cached(lambda: summaries(other, ()))
        assert read()[0].standing.checked == 1
        # PostgreSQL counts the writes of its other databases too.
        eventually(lambda: read() is read(), 5)
        own.add("acme", scored())
        assert read()[0].standing.checked == 2


def test_retention_passes_over_the_providers_with_no_new_verdict(tmp_path):
    with site(f"sqlite:///{tmp_path}/a.db") as own:
        retention, counts = Retention(Config(keep_verdicts=1), own.db), []
        for names in "ab", "cdefghij":
            for name in names:
                own.add(name, scored())
            retention.apply()
            counts.append(len(statements_of(retention.apply)))
        assert counts[0] == counts[1]
        own.add("a", scored())
        retention.apply()
        assert len(listing.find(own.db, listing.AnswerFilters("a")).rows) == 1


def test_each_provider_is_looked_at_once_as_a_peer(tmp_path, monkeypatch):
    looks, errors = [], Standing.honest_errors.fget
    with site(f"sqlite:///{tmp_path}/a.db") as own:
        for name in "abcde":
            own.clear(name)
        counting = property(lambda self: looks.append(1) or errors(self))
        monkeypatch.setattr(Standing, "honest_errors", counting)
        listed = [summary.as_json() for summary in summaries(own.db, ())]
    assert len(looks) == 5 and all(p["errors"][0]["peers_error_nats"] for p in listed)


@pytest.mark.parametrize("count", [2, 3, 6, 7])
def test_the_median_of_the_peers_leaves_out_the_provider_itself(count):
    sizes = {str(n): random.Random(n).randrange(4) / 4 for n in range(count)}
    peers = Peers(
        {n: Mock(honest_errors={"m": Estimate(x, 0, 2 * x)}) for n, x in sizes.items()}
    )
    for name in *sizes, "stranger":
        middle = median(size for other, size in sizes.items() if other != name)
        assert peers.median_error("m", name) == (middle, 0, 2 * middle)
