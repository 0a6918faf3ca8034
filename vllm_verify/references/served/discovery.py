# SPDX-License-Identifier: Apache-2.0
"""Finds out how a reference scores a prompt, and what else it has, by trying."""

from collections.abc import Callable
from dataclasses import replace

from vllm_verify.references.served.connection import (
    Connection,
    NotServed,
    ReferenceFailed,
    Refused,
    Unusable,
)
from vllm_verify.references.served.listing import ModelNames
from vllm_verify.references.served.remote_tokenizer import RemoteTokenizer
from vllm_verify.references.served.scorer import Dialect, Method, ScoredPrompt, Scorer
from vllm_verify.wire.routes import Route

TRIAL_TEXT = "Once upon a time, there was"
_DIALECTS = (
    *map(Dialect, Method),
    Dialect(Method.ECHO, takes_extras=False),
    Dialect(Method.ECHO, takes_ids=False),
    Dialect(Method.ECHO, takes_ids=False, takes_extras=False),
)
_WIDTHS = 20, 10, 5, 4, 3, 2


async def find_scorer(
    speaking: Callable[[Dialect], Scorer], trial: list[int], start: int | None
) -> Scorer:
    """`trial` begins with `start`, if the tokenizer has such a token."""

    async def problem_with(dialect: Dialect) -> ReferenceFailed | None:
        batch = [trial, trial[:-1]] if dialect.takes_batches else [trial]
        try:
            await speaking(dialect).score(*map(ScoredPrompt, batch))
        except ReferenceFailed as problem:
            # Most servers lack /generate, and each says so in its own way.
            if not (problem.is_of_the_request or dialect.method is Method.GENERATE):
                raise  # No other dialect would help.
            return problem
        return None

    with_start = [replace(_DIALECTS[-1], start=start)] * (start is not None)
    problems: dict[str, ReferenceFailed] = {}
    for dialect in (best_first := [*_DIALECTS, *with_start]):
        if (problem := await problem_with(dialect)) is None:
            break
        if dialect.method in (Method.GENERATE, Method.ENTRIES):
            continue  # Few servers have these, so their lack is not worth a word.
        # A reply says more than a refusal does.
        if isinstance(problems.get(str(dialect)), Refused | None):
            problems[str(dialect)] = problem
    else:
        tried = (f"With {name}: {each.detail}" for name, each in problems.items())
        raise Unusable(
            f"does not give the logprobs of a prompt on {Route.COMPLETIONS}. "
            + " ".join(tried)
        )
    # A better one may have failed only in an outage that has just ended.
    for better in best_first[: best_first.index(dialect)]:
        if not await problem_with(better):
            dialect = better
            break
    for width in _WIDTHS:
        if not await problem_with(wider := replace(dialect, width=width)):
            dialect = wider
            break
    batched = replace(dialect, takes_batches=True)
    return speaking(dialect if await problem_with(batched) else batched)


async def tokenizer_at(connection: Connection) -> RemoteTokenizer:
    """Of another server than the reference, which has its own name for the model."""
    try:
        name = (await ModelNames().find(connection)).name
        if found := await RemoteTokenizer.find(connection, name):
            return found
        problem = "gives no /tokenize and /detokenize."
    except ReferenceFailed as failure:
        problem = failure.problem
    raise ReferenceFailed(f"has a --tokenizer, {connection.address}, that {problem}")


async def takes_chats(connection: Connection, model: str) -> bool:
    """A base model has no template, and needs none."""
    turns = [{"role": "user", "content": "Hi"}]
    body = {"model": model, "messages": turns, "max_tokens": 1}
    try:
        await connection.buy(Route.CHAT, body, 1, 2**16)
    except NotServed:
        raise
    except ReferenceFailed:
        return False
    return True
