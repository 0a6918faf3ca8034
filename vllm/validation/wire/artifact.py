# SPDX-License-Identifier: Apache-2.0
"""Reads an artifact's shape. Whether its values hold is for the stages to say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.sample.deterministic_utils import (
    MAX_ENTRIES,
    Contract,
    find_contract,
    get_contract,
    is_decimal,
)
from vllm.validation.seeds import choice_of
from vllm.validation.wire.positions import PackedPositions, Position, pack_positions
from vllm_verify.verdicts import CheckFailed, Reason
from vllm_verify.wire.document import MAX_POSITIONS, check_limit
from vllm_verify.wire.request import SAMPLING_FIELDS, as_binary64, as_integer

HEADER_FIELDS = (
    "contract_version",
    "seed_domain",
    "inference_id",
    "seed",
    "model",
    "prompt_sha256",
)


@dataclass(frozen=True)
class Artifact:
    contract_version: str
    seed_domain: str
    inference_id: str
    seed: str
    model: str
    prompt_sha256: str
    sampling: dict[str, str]
    """The SAMPLING_FIELDS that are not null, as decimals."""
    setup: dict[str, str]
    positions: Sequence[Position]

    @property
    def contract(self) -> Contract:
        return get_contract(self.contract_version)

    @property
    def choice(self) -> int:
        """Whose stream of numbers it says that it was drawn from."""
        return choice_of(self.seed_domain) or 0


def read_artifact(artifact: Any) -> Artifact:
    if artifact is None:
        raise CheckFailed(Reason.MISSING_EVIDENCE, "The response has no artifact.")
    if not isinstance(artifact, dict):
        raise _malformed("The artifact is not an object.")
    # Before the shape, which another contract is free to change.
    if (
        find_contract(artifact.get("contract_version")) is None
        or choice_of(artifact.get("seed_domain")) is None
    ):
        raise CheckFailed(
            Reason.UNKNOWN_CONTRACT, "The contract version or seed domain is unknown."
        )
    for name in HEADER_FIELDS:
        if not isinstance(artifact.get(name), str):
            raise _malformed(f"The artifact's `{name}` is not a string.")
    return Artifact(
        **{name: artifact[name] for name in HEADER_FIELDS},
        sampling=_read_sampling(artifact.get("sampling")),
        setup=_read_strings(artifact.get("setup"), "`setup`"),
        positions=_read_positions(artifact.get("positions")),
    )


def stated_precision_bits(setup: Mapping[str, str]) -> int | None:
    text = setup.get("precision_bits", "")
    return int(text) if text in map(str, range(1, 65)) else None


def _read_sampling(sampling: Any) -> dict[str, str]:
    if not isinstance(sampling, dict) or sampling.get("temperature") is None:
        raise _malformed("The artifact has no `sampling.temperature`.")
    values = {}
    for name, (_, lowest, highest) in SAMPLING_FIELDS.items():
        value = sampling.get(name)
        if value is None:
            continue
        text = str(as_integer(as_binary64(value))) if name == "top_k" else value
        if not is_decimal(text) or not lowest <= float(text) <= highest:
            raise _malformed(f"The artifact's `sampling.{name}` is not a valid value.")
        values[name] = text
    return values


def _read_positions(positions: Any) -> Sequence[Position]:
    if positions is None or (isinstance(positions, list) and not positions):
        raise CheckFailed(Reason.MISSING_EVIDENCE, "The artifact has no positions.")
    if not isinstance(positions, list | PackedPositions):
        raise _malformed("The artifact's `positions` is not a list.")
    check_limit(len(positions), MAX_POSITIONS, "positions")
    if isinstance(positions, PackedPositions):
        return positions
    result = []
    for index, position in enumerate(positions):
        if not isinstance(position, dict) or type(position.get("token")) is not str:
            raise _malformed(f"Position {index} has no `token` string.")
        logprobs = _read_strings(position.get("logprobs"), f"Position {index}")
        result.append(Position(position["token"], logprobs))
    return pack_positions(result)


def _read_strings(mapping: Any, name: str) -> dict[str, str]:
    if mapping is None:
        return {}
    if (
        not isinstance(mapping, dict)
        or len(mapping) > MAX_ENTRIES
        or set(map(type, mapping.values())) - {str}
    ):
        raise _malformed(f"{name} must map at most {MAX_ENTRIES} strings to strings.")
    return mapping


def _malformed(detail: str) -> CheckFailed:
    return CheckFailed(Reason.MALFORMED_EVIDENCE, detail)
