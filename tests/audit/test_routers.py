# SPDX-License-Identifier: Apache-2.0
"""The real gateway before a router, whose upstreams are toy engines."""

import itertools
import json
import re
import subprocess

import pytest
import requests
from aiohttp import web

from tests.audit.asking import post
from tests.support.auditor import COMMAND, eventually
from tests.support.stand_ins import serving
from tests.support.toy_models import ToyEngine, toy_request
from tests.support.toy_servers import ToyProviders
from vllm_audit.config.routers import upstream_named_in
from vllm_audit.standing.summary import Summary
from vllm_audit.standing.upstreams import MAX_UPSTREAMS, StandingNames
from vllm_audit.store.database import Database
from vllm_audit.store.standings import add_counts, summaries

HONEST, SWAPPED = ToyEngine(sampler=None), ToyEngine(4, sampler=None)
numbers = itertools.count()


def as_events(response):
    """OpenRouter opens a stream with comments, and names the upstream in each chunk."""
    (choice,) = response["choices"]
    chunk = response | {"choices": [choice | {"delta": choice["message"]}]}
    del chunk["choices"][0]["message"]
    return f": OPENROUTER PROCESSING\n\ndata: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"


class Router(ToyProviders):
    """`choose` gives an upstream's name and its engine, from the request's wishes."""

    def __init__(self, choose):
        super().__init__({"router": None})
        self.choose = choose

    async def _chat(self, http):
        self.requests.append(request := await http.json())
        name, engine = self.choose(request.get("provider", {}))
        response = engine.answer(request) | {"provider": name}
        if request.get("stream"):
            text = as_events(response)
            return web.Response(text=text, content_type="text/event-stream")
        return web.json_response(response)


def obeying(engines):
    def choose(wishes):
        allowed = wishes.get("order") or wishes.get("only") or engines
        name = next(n for n in allowed if n not in wishes.get("ignore", ()))
        return name, engines[name]

    return choose


def ask(auditor, **fields):
    fields |= {"temperature": 0.7, "max_tokens": 64}
    return post(auditor, f"Question {next(numbers)}", "router", **fields)


def states(auditor):
    listed = auditor.get("/api/providers").json()["providers"]
    return {each["name"]: each["state"] for each in listed}


def test_one_cheating_upstream_is_avoided_and_the_others_are_cleared(gateway, tmp_path):
    router = Router(obeying({"Cheap": SWAPPED, "Io Net": HONEST, "Z.AI": HONEST}))
    auditor = gateway(router, settings="block = true")
    eventually(lambda: ask(auditor).json()["provider"] == "Io Net")
    # The router would never pick this one for a spot check.
    ask(auditor, stream=True, provider={"order": ["Z.AI"], "zdr": True})
    expected = {"router": "suspect", "router/Cheap": "fraud"}
    expected |= {"router/Io Net": "ok", "router/Z.AI": "ok"}
    eventually(lambda: states(auditor) == expected)
    spot_checks = [each for each in router.requests if each["temperature"] == 0]
    wishes = {"zdr": True, "ignore": ["Cheap"], "only": ["Z.AI"]}
    assert wishes | {"allow_fallbacks": False} in [
        r.get("provider") for r in spot_checks
    ]
    assert "router/Cheap" in auditor.provider("router")["why"]
    assert auditor.provider("router/Cheap")["sent_to"] == "router"
    assert re.findall("<h1.*<bdi>(.*)</bdi>", auditor.get("/").text) == ["router/Cheap"]
    for page in "/providers/router", "/providers/router/Io%20Net":
        assert auditor.get(page).ok

    named = "--provider", "router/Cheap"
    exporting = *COMMAND, "export", *named, "--output", "case.zip"
    subprocess.run(exporting, cwd=tmp_path, check=True)
    form = {"provider": "router/Cheap", "ledger": 1, "note": "It was put right."}
    assert requests.post(f"{auditor.url}/actions/dismiss", form).ok
    assert states(auditor)["router"] == "ok" and auditor.get("/").ok


def new_name(wishes):
    return f"Name {next(numbers)}"


def next_unconvicted_name(wishes):
    return f"Name {len(wishes.get('ignore', ()))}"


@pytest.mark.parametrize(
    "name_for",
    [
        new_name,
        pytest.param(next_unconvicted_name, marks=pytest.mark.slow),
        pytest.param(lambda _: "Always", marks=pytest.mark.slow),
        pytest.param(lambda _: f"Name {next(numbers) % 8}", marks=pytest.mark.slow),
    ],
)
def test_invented_names_escape_neither_conviction_nor_block(gateway, name_for):
    router = Router(lambda wishes: (name_for(wishes), SWAPPED))
    auditor = gateway(router, settings="block = true")
    eventually(lambda: ask(auditor).status_code == 403)
    assert (found := states(auditor))["router"] == "fraud"
    assert len(found) <= 1 + MAX_UPSTREAMS and "ok" not in found.values()


def test_every_request_is_sent_to_the_one_upstream_that_is_set(gateway):
    router = Router(obeying({"Cheap": SWAPPED, "Good": HONEST}))
    auditor = gateway(router, settings='upstream = "Good"')
    ask(auditor, provider={"order": ["Cheap"], "only": ["Cheap"], "zdr": True})
    eventually(lambda: states(auditor) == {"router": "ok"})
    ask(auditor, use_beam_search=True, seed=1, provider={"zdr": True})  # Not audited.
    wishes = {"zdr": True, "only": ["Good"], "allow_fallbacks": False}
    assert all(request["provider"] == wishes for request in router.requests)


@pytest.mark.slow
def test_a_log_is_split_by_upstream_and_a_cleared_one_vouches_for_no_other(tmp_path):
    lines = []
    for number in range(9):
        request = toy_request(number, temperature=0, stream=bool(number % 2))
        response = HONEST.answer(request) | {"provider": "Good" if number else "Rare"}
        response = as_events(response) if request["stream"] else response
        lines.append(json.dumps({"request": request, "response": response}))
    (tmp_path / "router.jsonl").write_text("\n".join(lines))
    with serving(ToyProviders({}).app()) as url:
        command = *COMMAND, "import", "router.jsonl", "--validator", url
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    for line in "router: unchecked", "router/Good: ok", "router/Rare: unchecked":
        assert line in done.stdout
    assert done.returncode == 3


def test_the_bound_on_standings_outlasts_a_restart():
    known = [Summary(f"router/Name {n}") for n in range(MAX_UPSTREAMS)]
    (names := StandingNames({})).update([Summary("router", upstreams=known)])
    assert names.of("router", {}, "Name 0") == "router/Name 0"
    assert names.of("router", {}, "New") == "router"


def test_an_upstreams_answer_ends_the_routers_run_of_errors(tmp_path):
    db, runs = Database(f"sqlite:///{tmp_path}/audit.db"), []
    for counter in ("router", "provider_error"), ("router/Good", "answers"):
        with db.writing() as tx:
            add_counts(db, tx, {counter: 9})
        runs.append(summaries(db, ["router"])[0].errors_in_a_row)
    assert runs == [9, 0]


def test_only_a_plain_name_is_taken_from_a_reply():
    tried = [{"provider": "A", "selected": False}, {"provider": "B", "selected": True}]
    whole = {"openrouter_metadata": {"endpoints": {"available": tried}}}
    assert upstream_named_in(whole) == upstream_named_in({"response": whole}) == "B"
    for name in "", "1", "..", "a/1", "<b>", "a\n", "a ", "a" * 100, ["a"], None:
        assert upstream_named_in({"provider": name}) is None
