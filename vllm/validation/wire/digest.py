# SPDX-License-Identifier: Apache-2.0
"""The hash that a node signs. docs/contract.md gives the encoding."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from vllm.v1.sample import exact_draw
from vllm.validation.wire.answer import Answer
from vllm.validation.wire.artifact import HEADER_FIELDS, Artifact
from vllm.validation.wire.bare import BareAnswer
from vllm.validation.wire.canonical import binary64_hex, with_length
from vllm.validation.wire.logprobs import Token
from vllm.validation.wire.positions import PackedPositions, Position

DIGEST_DOMAIN = "vllm-verifiable-answer-v1"

BARE_DIGEST_DOMAIN = "vllm-verifiable-bare-answer-v1"
CHOICES_DIGEST_DOMAIN = "vllm-verifiable-choices-v1"
_BLOCK_POSITIONS = 1024
_SHORT_LENGTHS = [f"\0\0\0{length:c}" for length in range(128)]


def answer_digest(answer: Answer) -> bytes:
    digest = hashlib.sha256()
    for part in _parts(answer):
        digest.update(part)
    return digest.digest()


def digest_preimage(answer: Answer) -> bytes:
    """The bytes whose SHA-256 is the digest, for a key that hashes what it signs."""
    return b"".join(_parts(answer))


def bare_digest(answer: BareAnswer, request_sha256: str) -> bytes:
    return hashlib.sha256(bare_preimage(answer, request_sha256)).digest()


def bare_preimage(answer: BareAnswer, request_sha256: str) -> bytes:
    """It covers the request, or a signed answer could be shown with another one."""
    reported = answer.logprobs
    ids = answer.token_ids or (reported.tokens if reported.has_ids else [])
    values = (
        binary64_hex(v) if math.isfinite(v) else "" for v in reported.top_logprobs
    )
    lists = (
        list(map(_token_text, reported.tokens)),
        list(map(str, reported.counts)),
        list(map(_token_text, reported.top_tokens)),
        list(values),
    )
    strings = [(str(len(items)), *items) for items in lists]
    return b"".join(
        (
            _length_prefixed((BARE_DIGEST_DOMAIN, request_sha256, str(len(ids)))),
            np.array(ids, ">u8").tobytes(),
            *map(_length_prefixed, chain(strings, _delivered_strings(answer))),
        )
    )


def choices_preimage(digests: Sequence[bytes]) -> bytes:
    """For a response with several choices, from the digest of each."""
    texts = (digest.hex() for digest in digests)
    return _length_prefixed((CHOICES_DIGEST_DOMAIN, str(len(digests)), *texts))


def _token_text(token: Token) -> str:
    return str(token) if isinstance(token, int) else f"x{token.hex()}"


def _parts(answer: Answer) -> Iterator[bytes]:
    yield from map(_length_prefixed, _header_strings(answer.artifact))
    yield from _encoded_positions(answer.artifact.positions)
    yield from map(_length_prefixed, _delivered_strings(answer))


def _header_strings(artifact: Artifact) -> Iterator[Sequence[str]]:
    yield DIGEST_DOMAIN, *(getattr(artifact, name) for name in HEADER_FIELDS)
    yield _pairs(artifact.sampling)
    yield _pairs(artifact.setup)
    yield (str(len(artifact.positions)),)


def _encoded_positions(positions: Sequence[Position]) -> Iterator[bytes]:
    if isinstance(positions, PackedPositions):
        for first in range(0, len(positions), _BLOCK_POSITIONS):
            block = positions.located[first : first + _BLOCK_POSITIONS]
            yield exact_draw.core.encode_positions(positions.text, block)
    else:
        for position in positions:
            yield _length_prefixed((position.token, *_pairs(position.logprobs)))


def _delivered_strings(answer: Answer | BareAnswer) -> Iterator[Sequence[str]]:
    message = answer.message
    yield message.content, message.reasoning, str(len(message.tool_calls))
    yield from message.tool_calls
    yield answer.finish_reason, *map(str, answer.usage or ("", "", ""))


def _pairs(mapping: Mapping[str, str]) -> list[str]:
    keys = sorted(mapping)  # Code points sort as their UTF-8 does.
    return [str(len(keys)), *_interleaved(keys, [mapping[key] for key in keys])]


def _length_prefixed(strings: Sequence[str]) -> bytes:
    # Positions are short ASCII strings, and can be encoded in one go.
    try:
        lengths = [_SHORT_LENGTHS[len(text)] for text in strings]
        return "".join(_interleaved(lengths, strings)).encode("ascii")
    except (IndexError, UnicodeEncodeError):
        return b"".join(map(with_length, strings))


def _interleaved(first: Sequence[str], second: Sequence[str]) -> list[str]:
    both = [""] * (2 * len(first))
    both[::2], both[1::2] = first, second
    return both
