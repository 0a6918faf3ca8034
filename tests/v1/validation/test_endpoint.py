# SPDX-License-Identifier: Apache-2.0
"""The validate route as an operator meets it: schema, key, limits, load, metrics."""

import base64
import copy
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jsonschema
import pytest
import requests
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from tests.support.answers import artifact_of, ask, mixed_requests, outcome, swap_token
from tests.support.servers import VALIDATE
from tests.v1.validation.go_command import go_verify
from vllm_verify.wire.document import MAX_BODY_BYTES

REQUEST = ask(temperature=1.1)


@pytest.fixture(scope="module")
def body(tiny_server):
    return {"request": REQUEST, "response": tiny_server.chat(REQUEST)}


def test_the_schema_describes_real_bodies(tiny_server, body):
    spec = tiny_server.send("GET", "/openapi.json").json()
    route = spec["paths"][VALIDATE]["post"]

    def check(part, document):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(document, {**schema, "components": spec["components"]})

    check(route["requestBody"], body)
    check(route["responses"]["200"], tiny_server.validate(**body, per_position=True))
    damaged = copy.deepcopy(body)
    artifact_of(damaged["response"])["positions"][0]["token"] = 5
    with pytest.raises(jsonschema.ValidationError):
        check(route["requestBody"], damaged)


def test_the_policy_is_the_servers_and_never_the_executors(server, parser_server):
    result = server.validate(REQUEST, server.chat(REQUEST) | {"policy": "production"})
    assert result["distance"]["policy"] == "default"
    result = parser_server.validate(REQUEST, parser_server.chat(REQUEST))
    assert (result["verdict"], result["distance"]["policy"]) == ("honest", "format-1")


def test_the_api_key_is_required(tiny_server, body):
    assert requests.post(tiny_server.url + VALIDATE, json=body).status_code == 401


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"inference_id": None}, 400, "inference_id"),
        ({"seed": 2**63}, 400, "64-bit"),
        ({"temperature": 3}, 400, "temperature"),
        ({"messages": []}, 400, "messages"),
        ({"messages": "\ud800"}, 400, "not a valid chat request"),
        ({"use_beam_search": True}, 400, "beam search"),
        ({"logit_bias": {"99999999": 1}}, 400, "logit_bias"),
        ({"model": "another"}, 404, "another"),
    ],
)
def test_a_bad_request_is_an_error(tiny_server, body, change, status, cause):
    reply = tiny_server.post(VALIDATE, {**body, "request": {**REQUEST, **change}})
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("response", [None, "text", 3, {}, [[]], {"error": {}}])
def test_a_bad_response_is_a_verdict(tiny_server, response):
    result = tiny_server.validate(REQUEST, response)
    assert outcome(result) == ("inconclusive", "malformed_response", "executor")


def test_limits(server):
    # Refused on the header alone: none of the body is ever sent.
    upload = server.start_upload(VALIDATE, MAX_BODY_BYTES + 1)
    assert upload.getresponse().status == 413
    # And as soon as the bytes that have arrived break a limit.
    upload = server.start_upload(VALIDATE, MAX_BODY_BYTES)
    upload.send(b"[" * 200)
    assert upload.getresponse().status == 413
    reply = server.send("POST", VALIDATE, data="[" * 100_000 + "]" * 100_000)
    assert reply.status_code == 413
    assert "limit" in reply.json()["error"]["message"]


def wait_for(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("the server never got there")


def test_uploads_that_stall_hold_nobody_up(server):
    body = {"request": REQUEST, "response": server.chat(REQUEST)}
    stalled = [server.start_upload(VALIDATE, 10) for _ in range(8 * 9)]
    try:
        server.send("GET", "/health")  # By now the server has taken them all in.
        assert server.post(VALIDATE, body, timeout=60).json()["verdict"] == "honest"
    finally:
        for connection in stalled:
            connection.close()


def test_a_full_queue_says_so_and_empties_when_its_clients_go(front_ends):
    server, engine = front_ends(), front_ends.engine
    body = {"request": REQUEST, "response": server.chat(REQUEST)}
    data, slots = (
        json.dumps(body).encode(),
        server.app.state.openai_serving_chat.validator.slots,
    )
    dropped = partial(server.metric, "vllm:validation_dropped_total")
    gone = dropped(cause="client_gone")

    front_ends.portal.call(partial(engine.pause_generation, mode="keep"))
    try:
        waiting = [server.start_upload(VALIDATE, len(data)) for _ in range(8 * 9)]
        for connection in waiting:
            connection.send(data)
        wait_for(lambda: slots._room == 0)
        reply = server.post(VALIDATE, body, timeout=60)
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
        for connection in waiting:
            connection.close()
        wait_for(lambda: dropped(cause="client_gone") == gone + len(waiting))
        assert not engine.output_processor.has_unfinished_requests()
    finally:
        front_ends.portal.call(engine.resume_generation)
    assert server.validate(**body)["verdict"] == "honest"


def test_metrics_outlive_an_elastic_scale_up(front_ends):
    server = front_ends()
    count = partial(server.metric, "vllm:validation_verdicts_total", stage="overall")
    server.validate(REQUEST, None)
    before, engine = count(), front_ends.engine
    # What AsyncLLM does when it adds engines.
    engine.logger_manager.__init__(engine.vllm_config, [0])
    server.validate(REQUEST, None)
    assert count() == before + 1


def test_32_validations_beside_16_generations(tiny_server, body):
    with ThreadPoolExecutor(48) as pool:
        checks = [pool.submit(tiny_server.validate, **body) for _ in range(32)]
        answers = [
            pool.submit(tiny_server.chat, r) for r in mixed_requests("load", 16, 8)
        ]
        health = []
        while not all(future.done() for future in checks + answers):
            health.append(tiny_server.send("GET", "/health", timeout=30).status_code)
            time.sleep(0.1)
    assert set(health) == {200}
    assert {check.result()["verdict"] for check in checks} == {"honest"}
    assert {answer.result()["usage"]["completion_tokens"] for answer in answers} == {8}


def test_metrics(tiny_server, body):
    verdicts = "vllm:validation_verdicts_total"
    watched = [
        (verdicts, {"stage": "overall", "verdict": "honest"}),
        (
            verdicts,
            {"stage": "replay", "reason": "replay_mismatch", "fault": "executor"},
        ),
        ("vllm:validation_score_count", {"score": "draw_gap"}),
        ("vllm:validation_stage_seconds_count", {"stage": "distance"}),
        ("vllm:validation_tail_draws_total", {}),
    ]
    hot = ask(temperature=2)
    response = tiny_server.chat(hot)
    positions = artifact_of(response)["positions"]
    in_tail = sum(p["token"] not in p["logprobs"] for p in positions)

    before = [tiny_server.metric(name, **labels) for name, labels in watched]
    tiny_server.validate(hot, response)
    swap_token(positions[0])
    tiny_server.validate(hot, response)
    after = [tiny_server.metric(name, **labels) for name, labels in watched]
    assert [b - a for a, b in zip(before, after, strict=True)] == [1, 1, 1, 1, in_tail]
    assert in_tail
    assert "fox" not in tiny_server.send("GET", "/metrics").text


def test_only_signed_evidence_convicts(tiny_server, body):
    key = ec.generate_private_key(ec.SECP256K1())
    public_key = key.public_key().public_bytes(
        serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint
    )

    def signed(response):
        digest = bytes.fromhex(tiny_server.validate(REQUEST, response)["digest"])
        der = key.sign(digest, ec.ECDSA(utils.Prehashed(hashes.SHA256())))
        raw = b"".join(n.to_bytes(32) for n in utils.decode_dss_signature(der))
        return {
            "signature": base64.b64encode(raw).decode(),
            "public_key": public_key.hex(),
        }

    tampered = copy.deepcopy(body["response"])
    tampered["choices"][0]["message"]["content"] += "!"
    signature = signed(body["response"])
    assert tiny_server.validate(**body, **signature)["verdict"] == "honest"
    result = tiny_server.validate(REQUEST, tampered, **signature)
    assert outcome(result) == ("inconclusive", "bad_signature", "unknown")
    assert (
        tiny_server.validate(REQUEST, tampered, **signed(tampered))["verdict"]
        == "fraud"
    )


def test_go_agrees_with_the_endpoint_on_real_answers(tiny_server):
    batch = mixed_requests("go", 16, 12)
    for request in batch[::2]:
        request["stream"] = True
    frauds = 0
    for index, (request, response) in enumerate(
        zip(batch, tiny_server.chat_all(batch), strict=True)
    ):
        for expected in "honest", "fraud":
            document = {"request": request, "response": response, "stages": ["replay"]}
            ours, go = (
                tiny_server.validate(**document),
                go_verify(json.dumps(document).encode()),
            )
            assert ours["verdict"] == expected
            for field in "verdict", "reason", "digest", "replay":
                assert go[field] == ours[field]
            position = artifact_of(response)["positions"][index % 12]
            if len(position["logprobs"].keys() - {position["token"], "tail"}) == 0:
                break
            swap_token(position)
            frauds += expected == "fraud"
    assert frauds >= 5
