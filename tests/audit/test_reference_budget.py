# SPDX-License-Identifier: Apache-2.0
"""What a service spends on its reference, and on which answers."""

import asyncio
import json
import subprocess
import time
from collections import Counter

import pytest
import requests

from tests.support.auditor import COMMAND, eventually
from tests.support.stand_ins import serving
from tests.support.toy_chats import ToyChat
from tests.support.toy_reference import ToyReference, audited
from tests.support.toy_vllm import MODEL
from vllm_audit.checking import budgets
from vllm_audit.config.settings import DAILY_BUDGET
from vllm_audit.store.database import Database
from vllm_audit.store.reference_budget import add_tokens
from vllm_verify.client import Cause, Trouble
from vllm_verify.references.served import backoff
from vllm_verify.references.served.budget import DAY_SECONDS, Budget
from vllm_verify.verdicts import CheckFailed
from vllm_verify.wire.request import read_job


def stored(own, verdict):
    """The ids of the provider's answers with that verdict."""
    page = own.auditor.get(f"/answers?verdict={verdict}").text
    return {part[:32] for part in page.split('href="/answers/')[1:]}


def test_two_of_sixteen_choices_are_paid_for_and_no_other_is_called_honest(tmp_path):
    with audited(tmp_path, ToyReference()) as own:
        assert own.spending["daily_budget"] == DAILY_BUDGET
        one = own.tokens_for(100, tokens=128)
        for _ in range(5):
            assert own.tokens_for(100, tokens=128, n=16) == 2 * one
        found = own.settled()
        assert (found["honest"], found["reasons"]) == (2, {"not_sampled": 5})
        assert found["state"] == "ok", "What chance left out is not held against it."
        picks = set()
        for answer in stored(own, "inconclusive"):
            pages = [f"/answers/{answer}?choice={n}" for n in range(16)]
            cards = [own.auditor.get(page).text for page in pages]
            picked = tuple(n for n in range(16) if "lead is-honest" in cards[n])
            assert len(picked) == 2
            picks.add(picked)
        assert len(picks) > 1


def test_a_cheat_on_half_of_the_choices_is_found(tmp_path):
    def cheat(choices):
        for each in choices[8:]:
            tokens = each["token_ids"] = [*range(20_000, 20_032)]
            each["message"]["content"] = "".join(f" w{token}" for token in tokens)
            each["logprobs"] = None

    with audited(tmp_path, ToyReference()) as own:
        own.server.edit = cheat
        for _ in range(16):
            own.ask(10, n=16)
            if own.settled()["state"] == "fraud":
                break
        assert own.settled()["state"] == "fraud"


def test_an_answer_that_times_out_is_paid_for_three_times_and_holds_up_none(tmp_path):
    with audited(tmp_path, ToyReference(), "timeout = 4") as own:
        own.server.trouble = lambda tokens: "hang" if tokens > 3000 else None
        before = own.spending["tokens"]
        own.ask(3000)
        own.ask(10)
        assert own.auditor.checked("acme", 2)["pending"] == 1
        found = own.settled()
        assert (found["honest"], found["skipped"]) == (2, {"reference_failed": 1})
        assert sum(tokens > 3000 for tokens in own.server.asked) == 3
        assert 9000 < own.spending["tokens"] - before < 12000
        (answer,) = stored(own, "refused")
        assert "gave no answer in 4 s" in own.auditor.get(f"/answers/{answer}").text


@pytest.mark.parametrize("trouble", [502, "hang"])
def test_a_reference_that_is_down_loses_no_answer_and_is_not_paid(tmp_path, trouble):
    with audited(tmp_path, ToyReference(), "timeout = 3") as own:
        one = own.tokens_for(100)
        before, asked = own.spending["tokens"], len(own.server.asked)
        own.server.trouble = lambda _: trouble
        own.ask(100)
        eventually(lambda: len(own.server.asked) > asked + 3)
        # The request that first meets a hang may have been billed.
        eventually(lambda: own.spending["tokens"] - before == one * (trouble == "hang"))
        own.server.trouble = lambda _: None
        found = own.settled()
        assert (found["honest"], found["skipped"]) == (3, {})


def test_a_reference_that_only_chats_is_given_up_on_only_while_it_works(monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_SECONDS", 0)
    chat, failing = ToyChat(), ""
    request = {"messages": [{"role": "user", "content": "Xyzzy"}], "temperature": 0}
    job = read_job({"request": request, "response": {}, "draw": "any"})

    def fail(sent, _):
        if failing in str(sent):
            raise Trouble(Cause.TIMED_OUT, "Late")

    async def details(reference, tries):
        found = []
        for _ in range(tries):
            with pytest.raises(CheckFailed) as raised:
                await reference.render(job, request)
            found.append(backoff.GIVEN_UP in raised.value.detail)
        return found

    async def run():
        nonlocal failing
        await (reference := chat.as_reference()).ready()
        chat.edit = fail
        assert not any(await details(reference, 6))
        failing = "Xyzzy"
        assert await details(reference, 4) == [False, True, True, True]

    asyncio.run(run())
    assert sum("Xyzzy" in str(sent) for sent in chat.requests) == 3


def test_a_budget_leaves_answers_out_and_then_lets_them_wait(tmp_path):
    def spend_up_to(tokens):
        db = Database(f"sqlite:///{tmp_path}/vllm-audit.db")
        add_tokens(db, own.url, tokens - own.spending["tokens_today"])
        db.close()

    with audited(tmp_path, ToyReference(), "daily_budget = 40_000") as own:
        assert own.tokens_for(45_000) == 0
        assert own.settled()["reasons"] == {"limit_exceeded": 1}
        assert own.tokens_for(10) > 0 and own.settled()["honest"] == 2

        spend_up_to(39_200)
        for _ in range(10):
            own.tokens_for(10)
        found = own.settled()
        assert found["skipped"] == {"over_budget": 12 - found["honest"]}
        assert found["honest"] < 7 and found["inconclusive"] == 1

        spend_up_to(40_000)
        own.ask(10)
        eventually(lambda: "budget" in own.auditor.provider("acme")["why"])
        assert own.auditor.provider("acme")["pending"] == 1
        assert own.spending["tokens_today"] <= 40_000


def test_an_import_judges_every_choice_whatever_a_service_has_spent(tmp_path):
    request = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "n": 5}
    request |= {"max_tokens": 16, "temperature": 0.7, "return_token_ids": True}
    with serving(ToyReference().app()) as url:
        add_tokens(db := Database(f"sqlite:///{tmp_path}/vllm-audit.db"), url, 10**9)
        db.close()
        response = requests.post(f"{url}/v1/chat/completions", json=request).json()
        record = {"request": request, "response": response}
        (tmp_path / "acme.jsonl").write_text(json.dumps(record))
        command = *COMMAND, "import", "acme.jsonl", "--reference", url
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 honest" in done.stdout and "over 80 tokens" in done.stdout, done


class InMemory(budgets.PacedBudget):
    __init__, add = Budget.__init__, Budget.add


def a_day_of(monkeypatch, answers):
    """The tokens spent on each of these (cost, scored), and in each hour."""
    budget, by_kind, by_hour, now = InMemory(DAILY_BUDGET), Counter(), Counter(), 0
    monkeypatch.setattr(time, "time", lambda: now)
    monkeypatch.setattr(budgets, "_SECRET", "fixed")

    async def run():
        nonlocal now
        for number, (cost, scored) in enumerate(answers):
            now = DAY_SECONDS * number / len(answers)
            try:
                with budgets.sampling(str(number)):
                    await budget.admit(cost, scored)
            except CheckFailed:
                continue
            await budget.add(cost)
            by_kind[cost, scored] += cost
            by_hour[now // 3600] += cost

    asyncio.run(run())
    return by_kind, by_hour


CHEAP, DEAR = (400, 300), (50_000, 100)


def test_traffic_well_within_the_budget_is_all_judged(monkeypatch):
    by_kind, _ = a_day_of(monkeypatch, ([CHEAP] * 100 + [DEAR]) * 40)
    assert by_kind == {CHEAP: 4000 * 400, DEAR: 40 * 50_000}


def test_heavy_traffic_is_judged_all_day_and_the_dearest_keeps_a_share(monkeypatch):
    by_kind, by_hour = a_day_of(monkeypatch, ([CHEAP] * 20 + [DEAR]) * 2000)
    assert 0.8 * DAILY_BUDGET < by_kind.total() < DAILY_BUDGET
    assert len(by_hour) == 24
    # The dear ones are 86% of the traffic's cost. At first, all are judged.
    later = by_kind.total() - 0.4 * DAILY_BUDGET
    assert 0.1 < (by_kind[DEAR] - 0.86 * 0.4 * DAILY_BUDGET) / later < 0.5
