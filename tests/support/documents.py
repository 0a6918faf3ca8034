# SPDX-License-Identifier: Apache-2.0
"""Builds small honest bodies for the validation endpoint, with no model."""

import copy
import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from vllm.v1.sample.deterministic_utils import (
    SEED_DOMAIN,
    TAIL,
    DrawRule,
    Sha256CounterRNG,
    choose_contract,
    decimal_sample_from_logprobs,
    derive_chain_bound_seed,
    position_seed,
)
from vllm.validation.cases import preimage_of
from vllm.validation.seeds import derive_choice_seed

Json = dict[str, Any]

LISTED = {"7": "-0.9", "10": "-1.1", "42": "-1.6"}
UNLISTED = "999"


def draw(logprobs: dict[str, str], seed: str, rule: DrawRule) -> str:
    """The token that an honest executor reports."""
    if rule.greedy:
        return max(logprobs, key=lambda token: float(logprobs[token]))
    rng = Sha256CounterRNG.from_seed_string(seed)
    token = decimal_sample_from_logprobs(
        logprobs, rng, rule.temperature, rule.top_p, rule.top_k, rule.min_p
    )
    return UNLISTED if token == TAIL else token


def draw_positions(
    request: Json, lists: Iterable[dict[str, str]], choice: int = 0
) -> list[Json]:
    """One honest position for each list of logprobs."""
    rule = rule_of(request)
    replayed = choose_contract(rule).replay_rule(rule)
    base_seed = derive_chain_bound_seed(request["seed"], request["inference_id"])
    base_seed = derive_choice_seed(base_seed, choice)
    return [
        {
            "token": draw(listed, position_seed(base_seed, i), replayed),
            "logprobs": listed,
        }
        for i, listed in enumerate(lists)
    ]


def rule_of(request: Json) -> DrawRule:
    filters = {n: request[n] for n in ("top_p", "top_k", "min_p") if n in request}
    return DrawRule.from_floats(request.get("temperature", 1.0), **filters)


def build_response(
    request: Json,
    positions: list[Json],
    content: str,
    finish_reason: str,
    prompt_tokens: Sequence[int],
    **header: Any,
) -> Json:
    """A chat completion whose header and usage fit the request and the positions.

    `header` adds or replaces fields of the artifact.
    """
    rule = rule_of(request)
    prompt = b"".join(token.to_bytes(4) for token in prompt_tokens)
    artifact = {
        "contract_version": choose_contract(rule).version,
        "seed_domain": SEED_DOMAIN,
        "inference_id": request["inference_id"],
        "seed": str(request["seed"]),
        "model": request.get("model", "made-up"),
        "prompt_sha256": hashlib.sha256(prompt).hexdigest(),
        "sampling": vars(rule).copy(),
        **header,
        "positions": positions,
    }
    choice = {"message": {"content": content}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": len(prompt_tokens), "completion_tokens": len(positions)}
    return {
        "choices": [{**choice, "artifact": artifact}],
        "usage": {**usage, "total_tokens": sum(usage.values())},
    }


def honest_body(
    lists: Sequence[dict[str, str]] = (LISTED,) * 3, seed: int = 7, **sampling: Any
) -> Json:
    sampling = sampling or {"temperature": 0.7, "top_k": 20}
    request = {"inference_id": "id-1", "seed": seed, "model": "m", **sampling}
    tail = {TAIL: "-0.5"} if choose_contract(rule_of(request)).has_tail else {}
    positions = draw_positions(request, (listed | tail for listed in lists))
    header = {"prompt_sha256": "00", "setup": {"max_tokens": "9"}}
    response = build_response(request, positions, "Hi é", "stop", range(5), **header)
    return {"request": request, "response": response}


def streamed(body: Json, pieces: int = 3) -> Json:
    """The same answer as a list of chunks, with every text cut into `pieces`."""
    body = copy.deepcopy(body)
    whole = body["response"]["choices"][0]
    message, positions = whole["message"], whole["artifact"].pop("positions")
    chunks: list[Json] = []
    offset = 0
    for index in range(pieces):

        def part(items: Any, index: int = index) -> Any:
            size = len(items)
            return items[size * index // pieces : size * (index + 1) // pieces]

        delta = {n: part(text) for n, text in message.items() if isinstance(text, str)}
        if calls := message.get("tool_calls"):
            delta["tool_calls"] = [
                {"index": i, "function": {n: part(t) for n, t in c["function"].items()}}
                for i, c in enumerate(calls)
            ]
        header = {} if chunks else whole["artifact"]
        piece = {**header, "positions": part(positions)}
        choice = {"delta": delta, "artifact": piece, "artifact_offset": offset}
        offset += len(piece["positions"])
        chunks.append({"choices": [choice]})
    chunks[-1]["choices"][0]["finish_reason"] = whole["finish_reason"]
    chunks.append({"choices": [], "usage": body["response"]["usage"]})
    return {**body, "response": chunks}


def labelled(body: Json) -> Json:
    """With the labels that a server puts on a response, and that a client goes by."""
    body = copy.deepcopy(body)
    is_stream = isinstance(body["response"], list)
    parts = body["response"] if is_stream else [body["response"]]
    for part in parts:
        kind = "chat.completion.chunk" if is_stream else "chat.completion"
        part |= {"id": "c", "object": kind, "model": body["request"]["model"]}
        for choice in part["choices"]:
            choice["index"] = 0
    parts[0]["choices"][0]["delta" if is_stream else "message"]["role"] = "assistant"
    return body


def event_lines(chunks: Iterable[Json]) -> list[str]:
    """A stream's server-sent events, without the blank lines."""
    return [*(f"data: {json.dumps(chunk)}" for chunk in chunks), "data: [DONE]"]


def sign(body: Json, secret: int = 1234567) -> tuple[bytes, bytes]:
    """Return r || s over the answer's digest, and the compressed public key."""
    key = ec.derive_private_key(secret, ec.SECP256K1())
    algorithm = ec.ECDSA(utils.Prehashed(hashes.SHA256()), deterministic_signing=True)
    digest = hashlib.sha256(preimage_of(body)).digest()
    r, s = utils.decode_dss_signature(key.sign(digest, algorithm))
    public_key = key.public_key().public_bytes(
        serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint
    )
    return r.to_bytes(32) + s.to_bytes(32), public_key


def signed(body: Json, secret: int = 1234567) -> Json:
    signature, public_key = sign(body, secret)
    return {**body, "signature": signature.hex(), "public_key": public_key.hex()}


def edited(body: Json, changes: Json) -> Json:
    """A copy with a new value at each dotted path. `...` removes what is there."""
    body = copy.deepcopy(body)
    for path, value in changes.items():
        *steps, last = path.split(".")
        parent: Any = body
        for step in steps:
            parent = parent[int(step) if isinstance(parent, list) else step]
        key = int(last) if isinstance(parent, list) else last
        if value is ...:
            del parent[key]
        else:
            parent[key] = value
    return body
