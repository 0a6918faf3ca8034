# SPDX-License-Identifier: Apache-2.0
"""The hash that a node signs. It covers all that a verdict of fraud can rest on."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping

from vllm.entrypoints.openai.validation.answer import Answer
from vllm.entrypoints.openai.validation.artifact import HEADER_FIELDS

DIGEST_DOMAIN = "vllm-verifiable-answer-v1"


def answer_digest(answer: Answer) -> bytes:
    digest = hashlib.sha256()
    for strings in _strings(answer):
        digest.update(b"".join(map(_length_prefixed, strings)))
    return digest.digest()


def _strings(answer: Answer) -> Iterator[Iterable[str]]:
    artifact, message = answer.artifact, answer.message
    yield DIGEST_DOMAIN, *(getattr(artifact, name) for name in HEADER_FIELDS)
    yield _pairs(artifact.sampling)
    yield _pairs(artifact.setup)
    yield (str(len(artifact.positions)),)
    for position in artifact.positions:
        yield position.token, *_pairs(position.logprobs)
    yield message.content, message.reasoning, str(len(message.tool_calls))
    yield from message.tool_calls
    yield answer.finish_reason, *map(str, answer.usage)


def _pairs(mapping: Mapping[str, str]) -> list[str]:
    return [str(len(mapping)), *(s for pair in sorted(mapping.items()) for s in pair)]


def _length_prefixed(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return len(data).to_bytes(4, "big") + data
