# SPDX-License-Identifier: Apache-2.0
"""The hash that a node signs. docs/reference/contract.md gives the encoding."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

from vllm.v1.sample import exact_draw
from vllm.validation.wire.answer import ContractAnswer
from vllm.validation.wire.artifact import HEADER_FIELDS
from vllm.validation.wire.positions import PackedPositions, Position
from vllm_verify.wire.canonical import interleaved, length_prefixed
from vllm_verify.wire.digest import delivered_strings

DIGEST_DOMAIN = "vllm-verifiable-answer-v1"

_BLOCK_POSITIONS = 1024


def answer_digest(answer: ContractAnswer) -> bytes:
    digest = hashlib.sha256()
    for part in _parts(answer):
        digest.update(part)
    return digest.digest()


def digest_preimage(answer: ContractAnswer) -> bytes:
    """The bytes whose SHA-256 is the digest, for a key that hashes what it signs."""
    return b"".join(_parts(answer))


def _parts(answer: ContractAnswer) -> Iterator[bytes]:
    artifact = answer.artifact
    header = [getattr(artifact, name) for name in HEADER_FIELDS]
    settings = _pairs(artifact.sampling) + _pairs(artifact.setup)
    count = str(len(artifact.positions))
    yield length_prefixed([DIGEST_DOMAIN, *header, *settings, count])
    yield from _encoded_positions(artifact.positions)
    yield from map(length_prefixed, delivered_strings(answer))


def _encoded_positions(positions: Sequence[Position]) -> Iterator[bytes]:
    if isinstance(positions, PackedPositions):
        for first in range(0, len(positions), _BLOCK_POSITIONS):
            block = positions.located[first : first + _BLOCK_POSITIONS]
            yield exact_draw.core.encode_positions(positions.text, block)
    else:
        for position in positions:
            yield length_prefixed((position.token, *_pairs(position.logprobs)))


def _pairs(mapping: Mapping[str, str]) -> list[str]:
    keys = sorted(mapping)  # Code points sort as their UTF-8 does.
    return [str(len(keys)), *interleaved(keys, [mapping[key] for key in keys])]
