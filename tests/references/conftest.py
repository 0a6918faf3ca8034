# SPDX-License-Identifier: Apache-2.0

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.support.scripted_server import MODEL, ScriptedServer
from vllm_verify.judging.judge import Judge
from vllm_verify.policies.built_in import PRODUCTION
from vllm_verify.references.served import ServedReference


@pytest.fixture(scope="module")
def judging():
    """Gives a function from a request and a response to their result."""
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()

        def start(server, base="/v1", tokenizer=None):
            if isinstance(tokenizer, ScriptedServer):
                tokenizer = runner.run(stack.enter_async_context(tokenizer.connected()))
            connection = runner.run(stack.enter_async_context(server.connected(base)))
            reference = ServedReference(connection, model=MODEL, tokenizer=tokenizer)
            found = runner.run(reference.ready())

            def judge(request, response):
                body = {"request": request, "response": response, "draw": "any"}
                own = Judge(reference, PRODUCTION)
                return runner.run(own.validate(body | {"per_position": True}))

            judge.dialect = found.scorer.dialect
            return judge

        yield start
        runner.run(stack.aclose())


@pytest.fixture(scope="module")
def judge(judging):
    """With DeepSeek V3.2's prompts."""
    from tests.support.scripted_models import server_of

    return judging(server_of("v3.2"))
