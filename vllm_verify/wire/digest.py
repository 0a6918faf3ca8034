# SPDX-License-Identifier: Apache-2.0
"""The hash that is signed of a bare answer, and of several choices."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from vllm_verify.wire.bare import BareAnswer
from vllm_verify.wire.canonical import binary64_hex, length_prefixed
from vllm_verify.wire.choices import Answer
from vllm_verify.wire.logprobs import Token

BARE_DIGEST_DOMAIN = "vllm-verifiable-bare-answer-v1"
CHOICES_DIGEST_DOMAIN = "vllm-verifiable-choices-v1"


def bare_digest(answer: BareAnswer, request_sha256: str) -> bytes:
    return hashlib.sha256(bare_preimage(answer, request_sha256)).digest()


def bare_preimage(answer: BareAnswer, request_sha256: str) -> bytes:
    """It covers the request, or a signed answer could be shown with another one."""
    reported = answer.logprobs
    ids = answer.token_ids or (reported.tokens if reported.has_ids else [])
    lists = (
        _token_texts(reported.tokens),
        list(map(str, reported.counts)),
        _token_texts(reported.top_tokens),
        _number_texts(reported.top_logprobs),
    )
    strings = [(str(len(items)), *items) for items in lists]
    return b"".join(
        (
            length_prefixed((BARE_DIGEST_DOMAIN, request_sha256, str(len(ids)))),
            np.array(ids, ">u8").tobytes(),
            *map(length_prefixed, chain(strings, delivered_strings(answer))),
        )
    )


def choices_preimage(digests: Sequence[bytes]) -> bytes:
    """For a response with several choices, from the digest of each."""
    texts = (digest.hex() for digest in digests)
    return length_prefixed((CHOICES_DIGEST_DOMAIN, str(len(digests)), *texts))


def _token_texts(tokens: list[Token]) -> list[str]:
    return [f"x{t.hex()}" if isinstance(t, bytes) else f"{t}" for t in tokens]


def _number_texts(values: list[float]) -> list[str]:
    """`binary64_hex` of each, or nothing where it is not finite."""
    texts = binary64_hex(values)
    for index in np.flatnonzero(~np.isfinite(values)):
        texts[index] = ""
    return texts


def delivered_strings(answer: Answer) -> Iterator[Sequence[str]]:
    message = answer.message
    yield message.content, message.reasoning, str(len(message.tool_calls))
    yield from message.tool_calls
    yield answer.finish_reason, *map(str, answer.usage or ("", "", ""))
