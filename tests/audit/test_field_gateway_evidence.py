# SPDX-License-Identifier: Apache-2.0
"""A provider is asked for all that it takes, and each answer is judged on its own."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests

from tests.audit.asking import decoded
from tests.audit.field import field_of_providers
from tests.support.auditor import eventually
from tests.support.stand_ins import PROFILE
from vllm_audit.config.settings import Config
from vllm_audit.gateway.accepted_fields import FIRST_PAUSE_REQUESTS
from vllm_audit.gateway.planning import RequestPlanner
from vllm_verify.wire.routes import Route

pytestmark = pytest.mark.xdist_group("gateway evidence")

ALL = {"seed", "inference_id", "return_token_ids", "logprobs"}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
UPGRADED = "cd" * 32
SETTINGS = {
    "quiet": {"logprobs": False},
    "contract-strict": {"draw": "contract"},
    "contract-stock": {"draw": "contract"},
    "vllm-strict": {"draw": "vllm"},
    "vllm-stock": {"draw": "vllm"},
    "any-fork": {"draw": "any"},
    "pinned-fork": {"profile": UPGRADED},
}


@pytest.fixture(scope="module")
def give(tmp_path_factory):
    with field_of_providers(tmp_path_factory.mktemp("audit"), SETTINGS) as give:
        yield give


@pytest.fixture
def stock(give):
    provider = give()
    provider.kind = "stock"
    return provider


def asked(provider, **fields):
    """What each try at one more request asks for."""
    provider.received.clear()
    assert provider.ask(**fields).ok
    return [request.keys() & ALL for request in provider.received]


def pin_sent(provider):
    provider.received.clear()
    assert provider.ask().ok
    return provider.received[0].get("profile")


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_are_asked_for_and_stripped(stock, stream):
    got = decoded(stock.ask(stream=stream))
    assert (got[0] if stream else got)["choices"][0]["logprobs"] is None
    (sample,) = stock.samples(1)
    assert (sample["request"]["logprobs"], sample["request"]["top_logprobs"]) == (
        True,
        5,
    )
    assert '"logprob": -0.5' in sample["response"]


def test_the_apps_own_logprobs_stay(stock):
    assert stock.ask(logprobs=True).json()["choices"][0]["logprobs"]
    assert "top_logprobs" not in stock.received[0]


@pytest.mark.parametrize(
    ("fields", "sent"), [({}, 5), ({"logprobs": 0}, 0), ({"echo": True}, None)]
)
def test_logprobs_of_a_completion(stock, fields, sent):
    url = f"{stock.auditor.url}/{stock.name}/v1/completions"
    assert requests.post(url, json={"prompt": "Hi", **fields}).ok
    (request,) = stock.received
    assert request.get("logprobs") == sent and "top_logprobs" not in request


def test_logprobs_are_needed_only_where_an_artifact_may_be_missing(give):
    provider = give()
    assert [asked(provider), asked(provider)] == [[ALL], [ALL - {"logprobs"}]]
    assert "logprobs" in asked(provider, seed=1)[0]
    provider.kind = "stock"
    provider.ask()
    provider.kind = "fork"
    assert [asked(provider), asked(provider)] == [[ALL], [ALL]]


def test_logprobs_can_be_turned_off(give, tmp_path):
    assert asked(give("quiet")) == [ALL - {"logprobs"}]
    settings = {"loud": {"logprobs": True}}
    with field_of_providers(tmp_path, settings, "--no-logprobs") as give:
        assert [asked(give()), asked(give("loud"))] == [[ALL - {"logprobs"}], [ALL]]


@pytest.mark.parametrize(
    "refused",
    [{"logprobs"}, ALL - {"logprobs"}, {"seed"}, {"inference_id"}],
    ids=range(4),
)
def test_it_is_asked_for_all_that_it_takes(stock, refused):
    stock.refuses(lambda request: request.keys() & refused)
    assert max(len(asked(stock)) for _ in range(6)) == 2
    assert asked(stock) == [ALL - refused]


def test_it_learns_from_many_requests_at_once(stock):
    stock.refuses(lambda request: "logprobs" in request)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: stock.ask().ok, range(16)))
    assert [ALL - {"logprobs"}] in [asked(stock) for _ in range(6)][-2:]


def test_logprobs_refused_only_with_tools_in_a_stream(stock):
    stock.refuses(lambda request: request.keys() >= {"logprobs", "tools", "stream"})
    for _ in range(7):
        stock.ask(tools=TOOLS, stream=True)
    assert asked(stock, tools=TOOLS, stream=True) == [ALL - {"logprobs"}]
    assert asked(stock, tools=TOOLS) == asked(stock, stream=True) == [ALL]


def test_one_refusal_changes_nothing(stock):
    stock.kind = "strictest"
    assert asked(stock) == [ALL, set()]
    stock.kind = "stock"
    assert asked(stock) == [ALL]


def test_what_was_refused_is_tried_again_less_and_less_often(stock):
    stock.refuses(lambda request: "seed" in request)
    tries = [i for i in range(3 * FIRST_PAUSE_REQUESTS) if len(asked(stock)) == 2]
    assert tries == [0, 1, 2, 3 + FIRST_PAUSE_REQUESTS]
    stock.misbehaviour = None
    eventually(lambda: asked(stock) == [ALL])
    assert asked(stock) == [ALL]


def test_each_answer_is_judged_on_what_it_has(give):
    provider = give()
    eventually(lambda: pin_sent(provider) == PROFILE)
    count = len(provider.requests)
    for index, provider.kind in enumerate(("stock", "fork", "strictest", "stock")):
        provider.ask(str(index), stream=index == 3)
    samples = provider.samples(count + 4)[:4]
    assert [
        (s["draw"], s.get("fallback"), s["request"].get("profile")) for s in samples
    ] == [
        ("vllm", "any", None),
        ("contract", None, PROFILE),
        ("any", None, None),
        ("vllm", "any", None),
    ]
    assert provider.standing()["reasons"] == {}


@pytest.mark.parametrize(
    ("name", "draw", "falls_short"),
    [
        ("contract-strict", "any", True),
        ("contract-stock", "vllm", True),
        ("vllm-strict", "any", True),
        ("vllm-stock", "vllm", False),
        ("any-fork", "any", False),
        ("pinned-fork", "any", True),
    ],
)
def test_it_is_held_to_what_the_operator_has_fixed(give, name, draw, falls_short):
    provider = give(name)
    provider.kind = name.partition("-")[2]
    assert all(provider.ask(str(index)).ok for index in range(10))
    assert {(s["draw"], s.get("fallback")) for s in provider.samples(10)} == {
        (draw, None)
    }
    assert provider.standing()["reasons"] == (
        {"offers_less": 10} if falls_short else {}
    )


@pytest.mark.parametrize("first", ["provider", "validator"])
def test_a_stale_pin_is_learned_again(give, first, monkeypatch):
    provider = give()
    servers = {"provider": provider, "validator": provider.validator}
    eventually(lambda: pin_sent(provider) == PROFILE)
    monkeypatch.setattr(servers.pop(first), "profile", UPGRADED)
    eventually(lambda: pin_sent(provider) is None)
    assert "inference_id" in provider.received[0]
    monkeypatch.setattr(*servers.values(), "profile", UPGRADED)
    eventually(lambda: pin_sent(provider) == UPGRADED)
    assert len(provider.received) == 1
    eventually(lambda: not provider.standing()["pending"])
    assert provider.standing()["reasons"] == {}


def test_with_no_use_for_artifacts_it_asks_for_none(monkeypatch):
    monkeypatch.setattr(Config, "asks_for_artifacts", False)
    config = Config(providers={"a": {"url": "http://127.0.0.1", "profile": PROFILE}})
    plan = RequestPlanner(config, SimpleNamespace()).plan("a", Route.COMPLETIONS, {})
    assert plan.outgoing.sent.keys() == ALL - {"inference_id"}
