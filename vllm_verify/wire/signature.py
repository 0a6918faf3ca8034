# SPDX-License-Identifier: Apache-2.0
"""Verifies a secp256k1 signature over an answer's digest."""

import base64
from contextlib import suppress
from functools import partial

from vllm_verify.optional import needing_extra
from vllm_verify.verdicts import CheckFailed, Reason


def is_signed_by(digest: bytes, signature: str, public_key: str) -> bool:
    """`signature` is r || s, with or without a recovery byte; the key is compressed."""
    cannot_check = partial(CheckFailed, Reason.VALIDATOR_ERROR)
    with needing_extra("signatures", "Checking a signature", cannot_check):
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import ec, utils
    algorithm = ec.ECDSA(utils.Prehashed(hashes.SHA256()))
    try:
        raw = _decode(signature, (64, 65))
        key = ec.EllipticCurvePublicKey.from_encoded_point(
            ec.SECP256K1(), _decode(public_key, (33,))
        )
    except ValueError:
        return False
    # Ethereum puts the recovery byte last, and Bitcoin first.
    for pair in {raw[:64], raw[-64:]}:
        r, s = int.from_bytes(pair[:32]), int.from_bytes(pair[32:])
        with suppress(InvalidSignature):
            key.verify(utils.encode_dss_signature(r, s), digest, algorithm)
            return True
    return False


def _decode(text: str, sizes: tuple[int, ...]) -> bytes:
    digits = text.removeprefix("0x")
    if len(digits) / 2 in sizes:
        return base64.b16decode(digits, casefold=True)
    data = base64.b64decode(text, validate=True)
    # Decoders differ in what they forgive, so only the canonical form counts.
    if len(data) not in sizes or base64.b64encode(data).decode() != text:
        raise ValueError("neither hex nor base64 of the right size")
    return data
