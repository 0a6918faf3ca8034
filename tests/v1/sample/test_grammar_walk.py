# SPDX-License-Identifier: Apache-2.0
"""A given answer's masks, step by step, under each of upstream's backends."""

import numpy as np
import pytest

from tests.support.answers import EOS
from tests.support.servers import SMALL_MODEL
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.deterministic.measuring.grammars import GrammarWalk
from vllm.v1.deterministic.params import GivenTokens
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

PROMPT = [300] * 5
every_backend = pytest.mark.parametrize("backend", ["xgrammar", "guidance", "outlines"])


@pytest.fixture(scope="module")
def manager():
    made = StructuredOutputManager(EngineArgs(SMALL_MODEL).create_engine_config())
    made._use_async_grammar_compilation = False
    yield made
    made.clear_backend()


def walk_of(manager, backend, tokens):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="[0-9]+;"))
    params.structured_outputs._backend = backend
    params._given_tokens = GivenTokens(tokens, np.zeros(0), in_prefill=True)
    request = Request("a", PROMPT + tokens[:-1], params, None)
    manager.grammar_init(request)
    return GrammarWalk(request, manager)


def allowed(*steps):
    """[positions, vocab]"""
    rows = [masks.distinct[masks.indices] for masks in steps]
    return np.unpackbits(np.concatenate(rows), axis=1, bitorder="little").astype(bool)


@every_backend
def test_steps_and_a_restart_give_the_same_masks(manager, backend):
    """The answer goes on after the grammar's end, as under `ignore_eos`."""
    tokens = [*manager.tokenizer.encode("1234567890;"), EOS, 300, 301]
    walk, end = walk_of(manager, backend, tokens), len(PROMPT) + len(tokens) - 1
    whole = walk.advance(end)
    assert len(whole.distinct) == 4
    assert allowed(whole)[np.arange(len(tokens)), tokens].all()
    assert allowed(whole)[:, 300].tolist() == [False] * 12 + [True] * 2

    walk.restart()
    assert walk.advance(len(PROMPT) - 1).end == 0
    steps = [walk.advance(computed) for computed in (len(PROMPT), 9, end)]
    assert [masks.start for masks in steps] == [0, 1, 5]
    assert np.array_equal(allowed(*steps), allowed(whole))


@every_backend
def test_a_rejected_token_ends_the_answer(manager, backend):
    tokens = manager.tokenizer.encode("12x345")
    walk = walk_of(manager, backend, tokens)
    first, second = walk.advance(9), walk.advance(10)
    assert (first.end, first.length, second.end, second.length) == (3, 3, 3, 3)
    assert not allowed(first)[2, tokens[2]]
