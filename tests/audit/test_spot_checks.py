# SPDX-License-Identifier: Apache-2.0
"""The real gateway at its default options, before providers that are toy engines."""

import json
import time

import pytest
import requests

from tests.support.auditor import eventually
from tests.support.toy_models import ToyEngine
from tests.support.toy_servers import ToyProviders
from vllm_audit.gateway.spot_requests import app_prompt, spot_request
from vllm_verify.wire.routes import Route

OWN_DRAW, FOUR_BITS = ToyEngine(sampler=None), ToyEngine(0.7, sampler=None)
TOOLS = [{"type": "function", "function": {"name": "pay"}}]


def ask(auditor, name, text, headers=None, **fields):
    messages = [{"role": "user", "content": text}]
    body = {"model": "m", "messages": messages, "temperature": 0.7, "max_tokens": 32}
    url = f"{auditor.url}/{name}/v1/chat/completions"
    return requests.post(url, json=body | fields, headers=headers, timeout=60)


def reaching(auditor, name, state):
    eventually(lambda: auditor.provider(name)["state"] == state)
    return auditor.provider(name)


def once_quiet(toys):
    count = None
    while count != (count := len(toys.requests)):
        time.sleep(2)
    return [each for each in toys.requests if each[0]["temperature"] == 0]


def test_one_request_is_enough_to_clear_the_honest_and_suspect_the_rest(gateway):
    cold = ToyEngine(0.7, None, {"temperature": 0.2}, "forged")
    engines = {"honest": OWN_DRAW, "cheap": FOUR_BITS, "sly": cold}
    auditor = gateway(ToyProviders(engines))
    for name in engines:
        assert ask(auditor, name, "Why are there tides?").ok
    honest = reaching(auditor, "honest", "ok")
    assert "greedy tokens" in honest["why"] and honest["sampler"] is None
    assert 0 < honest["spot_checks"]["tokens"] <= 4000
    assert "spot checks cost you" in auditor.get("/providers/honest").text
    for name in "cheap", "sly":
        found = reaching(auditor, name, "suspect")
        assert found["error_nats"]["low"] >= 0.25
        assert found["spot_checks"]["output_tokens"] <= 300


def test_a_spot_check_keeps_to_the_key_and_the_prompt_of_one_request(gateway):
    auditor = gateway(toys := ToyProviders({"acme": OWN_DRAW}))
    for app in "alice", "bob":
        headers = {"Authorization": f"Bearer {app}", "Idempotency-Key": "once"}
        fields = {"tools": TOOLS, "store": True, "user": app, "model": f"{app}'s"}
        ask(auditor, "acme", f"A secret of {app}", headers, **fields)
    checks = once_quiet(toys)
    assert sum("secret" in str(request["messages"]) for request, _ in checks) == 2
    for request, headers in checks:
        app = headers["Authorization"].removeprefix("Bearer ")
        assert {"alice": "bob", "bob": "alice"}[app] not in json.dumps(request)
        assert not request.keys() & {"tools", "store", "user"}
        assert "Idempotency-Key" not in headers


@pytest.mark.slow
def test_after_their_budget_they_cost_a_hundredth_of_the_traffic(gateway):
    def bill(response):  # Another prompt, so that no state is ever reached.
        response["usage"]["prompt_tokens"] = 300

    auditor = gateway(toys := ToyProviders({"acme": OWN_DRAW}, bill))
    ask(auditor, "acme", "Hello")
    first = len(once_quiet(toys))
    costs = auditor.provider("acme")["spot_checks"]
    assert costs["answers"] == first and 3400 < costs["tokens"] <= 4000 + 300

    auditor.kill()
    auditor.start()
    for number in range(100):
        ask(auditor, "acme", f"Question {number}")
    auditor.checked("acme", first + 101)
    ask(auditor, "acme", "One more")
    assert len(once_quiet(toys)) - first in (1, 2)


@pytest.mark.parametrize(
    ("options", "fields"), [(["--no-spot-checks"], {}), ([], {"temperature": 0})]
)
def test_none_is_sent_if_they_are_off_or_the_apps_answers_will_do(
    gateway, options, fields
):
    toys = ToyProviders({"acme": ToyEngine(0, None)})
    auditor = gateway(toys, "--sample-rate", "1", *options)  # Even once it is `ok`.
    for number in range(5):
        ask(auditor, "acme", f"Question {number}", max_tokens=128, **fields)
        found = auditor.checked("acme", number + 1)
    once_quiet(toys)
    assert len(toys.requests) == 5
    assert found["state"] == ("ok" if fields else "unchecked")


@pytest.mark.parametrize(
    "edit",
    [
        lambda response: response["usage"].update(prompt_tokens=2),
        pytest.param(
            lambda response: response["usage"].update(prompt_tokens=9),
            marks=pytest.mark.slow,
        ),
        lambda response: response.pop("usage"),
    ],
    ids=["short", "long", "no usage"],
)
def test_what_it_reports_of_its_prompt_does_not_lift_a_block(gateway, edit):
    toys = ToyProviders({"acme": ToyEngine(5, None), "honest": OWN_DRAW}, edit)
    auditor = gateway(toys, settings="block = true")
    for name in toys.engines:
        ask(auditor, name, "Hello", max_tokens=256, temperature=1)
    eventually(lambda: ask(auditor, "acme", str(time.time())).status_code == 403)
    assert auditor.provider("acme")["state"] == "suspect"
    once_quiet(toys)
    assert ask(auditor, "honest", "Hello again").ok


def test_traffic_that_cannot_be_audited_withholds_ok(gateway):
    auditor = gateway(ToyProviders({"acme": OWN_DRAW}), "--sample-rate", "1")
    ask(auditor, "acme", "Hello")
    reaching(auditor, "acme", "ok")
    for _ in range(12):
        ask(auditor, "acme", "Hello", use_beam_search=True)
    found = reaching(auditor, "acme", "unchecked")
    assert found["unjudged_share"] > 0.2 and "could not be audited" in found["why"]


@pytest.mark.slow
def test_a_precision_or_a_trusted_provider_moves_the_line(gateway, tmp_path):
    engines = dict.fromkeys(("own", "eight", "peer"), ToyEngine(0.3, None, None, "own"))
    auditor = gateway(ToyProviders(engines))
    for number in range(8):
        ask(auditor, "peer", f"Question {number}", max_tokens=128)
    reaching(auditor, "peer", "suspect")

    def restart_with(name, setting):
        config, header = tmp_path / "audit.toml", f"[providers.{name}]\n"
        config.write_text(config.read_text().replace(header, f"{header}{setting}\n"))
        auditor.kill()
        auditor.start()
        ask(auditor, name, "Hello")
        reaching(auditor, name, "ok")

    restart_with("eight", "precision = 8")
    assert auditor.provider("peer")["state"] == "suspect"
    restart_with("own", "trusted = true")
    ask(auditor, "peer", "Hello")
    reaching(auditor, "peer", "ok")


@pytest.mark.parametrize(
    ("route", "fields", "is_used"),
    [
        (Route.CHAT, {"messages": [{"role": "user", "content": "Hi" * 400}]}, False),
        (Route.CHAT, {"messages": [{"role": "user", "content": [{}]}]}, False),
        (Route.CHAT, {"messages": [{"role": "tool", "content": "Hi"}]}, False),
        (Route.CHAT, {"messages": [], "max_completion_tokens": 9}, False),
        (Route.COMPLETIONS, {"prompt": [1, 2]}, False),
        (Route.COMPLETIONS, {"prompt": "Hi"}, True),
        (Route.RESPONSES, {"input": "Hi", "store": True}, True),
        (Route.MESSAGES, {"messages": [{"role": "user", "content": "Hi"}]}, True),
    ],
)
def test_only_a_short_text_is_taken_from_the_app(route, fields, is_used):
    request, most = spot_request(fields, route, app_prompt(fields, route))
    assert ('"Hi"' in json.dumps(request)) == is_used
    (limit,) = request.keys() & route.limit_fields
    assert limit in fields or limit == route.limit_fields[-1]
    assert request["temperature"] == 0 and request[limit] <= 80 and most < 700
    assert request.get("store") is (False if route is Route.RESPONSES else None)
