# SPDX-License-Identifier: Apache-2.0
"""A difference excuses only what it could have caused, and never stops Stage 2."""

import pytest

from tests.support.answers import (
    THINK,
    artifact_of,
    ask,
    check_honest,
    fraud,
    inconclusive,
    outcome,
    profile_of,
)
from tests.support.documents import edited
from tests.support.servers import serve

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ARTIFACT = "choices.0.artifact"
REQUEST = ask(max_tokens=64, ignore_eos=True)
CONVICTED = fraud("distance_exceeded")


def cheated(server):
    """Drawn by the contract, from other logits than the request's."""
    honest, other = (
        server.chat(REQUEST),
        server.chat(REQUEST | ask("Hi", max_tokens=64)),
    )
    changes = {
        f"{ARTIFACT}.prompt_sha256": artifact_of(honest)["prompt_sha256"],
        "usage": honest["usage"],
    }
    return edited(other, changes)


def test_an_idle_parser_excuses_nothing(front_ends):
    plain, parsing = front_ends(), front_ends.parsing("hermes")
    for executor, validator in (plain, parsing), (parsing, plain):
        check_honest(validator, [REQUEST], [executor.chat(REQUEST)])
        assert outcome(validator.validate(REQUEST, cheated(executor))) == CONVICTED


def with_setup(response, claims):
    setup = artifact_of(response)["setup"] | claims
    return edited(response, {f"{ARTIFACT}.setup": setup})


@pytest.mark.parametrize(
    "claims",
    [
        {"reasoning_parser": "qwen3"},
        {"stop_token_ids": "2,7"},
        {"skip_special_tokens": "false"},
        {"grammar": "outlines", "grammar_source": "0"},
        {"reasoning_end_token_ids": "9"},
        {"long_rope": "long"},
        {"max_tokens": "9999"},
        {"request.stop": "0", "request.echo": "0"},
        {"a setting of its own": "on"},
    ],
    ids=str,
)
def test_nor_does_any_other_idle_setting(front_ends, claims):
    server = front_ends()
    result = server.validate(REQUEST, with_setup(cheated(server), claims))
    assert outcome(result) == CONVICTED


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("prompt_sha256", "0" * 64, "prompt_differs"),
        ("model", "another", "model_differs"),
        ("setup.masked_token_ids_sha256", "0", "setup_differs"),
        ("setup.precision_bits", "4", "setup_differs"),
        ("setup.media", "0", "prompt_differs"),
    ],
)
def test_a_false_claim_is_measured_and_a_pin_makes_it_count(
    front_ends, path, value, reason
):
    server = front_ends()
    request = REQUEST | {"model": server.model}
    response = edited(cheated(server), {f"{ARTIFACT}.{path}": value})
    result = server.validate(request, response)
    assert outcome(result) == inconclusive(reason, "unknown")
    assert result["distance"]["log10_evidence"] >= 6
    assert not result["distance"]["counts"]

    result = server.validate(request, response, profile=profile_of(server))
    assert outcome(result) == CONVICTED
    assert result["distance"]["counts"]


def test_another_release_may_start_a_grammar_elsewhere(parser_server):
    """With hidden reasoning, 0.35 starts it at once. A bias stands in for that."""
    grammar = {"structured_outputs": {"regex": "[a-z ]+"}, "thinking_token_budget": 12}
    request = ask(**THINK, **grammar, include_reasoning=False, max_tokens=16)
    (honest,) = check_honest(parser_server, [request])
    setup = artifact_of(honest)["setup"]
    other = parser_server.chat(request | {"logit_bias": {"9000": 100}})
    other = edited(other, {f"{ARTIFACT}.setup": setup})
    assert outcome(parser_server.validate(request, other)) == CONVICTED

    older = with_setup(other, {"grammar": setup["grammar"].partition(",")[0]})
    result = parser_server.validate(request, older)
    assert outcome(result) == inconclusive("setup_differs", "unknown")


@pytest.mark.slow
def test_135m_sold_as_360m_to_a_validator_with_a_tool_parser(server):
    options = "--enable-auto-tool-choice", "--tool-call-parser", "pythonic"
    one_name = "--served-model-name", server.model
    with serve(*options, *one_name, model=LARGER_MODEL) as validator:
        assert outcome(validator.validate(REQUEST, server.chat(REQUEST))) == CONVICTED
