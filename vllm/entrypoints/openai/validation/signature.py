# SPDX-License-Identifier: Apache-2.0
"""Verifies a secp256k1 signature over an answer's digest."""

import base64

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils


def is_signed_by(digest: bytes, signature: str, public_key: str) -> bool:
    """`signature` is r || s, with or without a recovery byte; the key is compressed."""
    try:
        raw = _decode(signature, (64, 65))
        key = ec.EllipticCurvePublicKey.from_encoded_point(
            ec.SECP256K1(), _decode(public_key, (33,))
        )
        r, s = int.from_bytes(raw[:32]), int.from_bytes(raw[32:64])
        algorithm = ec.ECDSA(utils.Prehashed(hashes.SHA256()))
        key.verify(utils.encode_dss_signature(r, s), digest, algorithm)
    except (ValueError, InvalidSignature):
        return False
    return True


def _decode(text: str, sizes: tuple[int, ...]) -> bytes:
    digits = text.removeprefix("0x")
    if len(digits) / 2 in sizes:
        data = base64.b16decode(digits, casefold=True)
    else:
        data = base64.b64decode(text, validate=True)
    if len(data) not in sizes:
        raise ValueError("wrong length")
    return data
