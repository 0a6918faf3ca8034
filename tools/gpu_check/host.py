# SPDX-License-Identifier: Apache-2.0
"""The cards that were found, and what the operator asked for."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

ROOT = Path(__file__).parents[2]
VOCABULARY = 151_936
GIB = 2**30


class Card(NamedTuple):
    number: int
    name: str
    memory: int
    capability: tuple[int, int]


@dataclass(frozen=True)
class Host:
    cards: tuple[Card, ...]
    is_rehearsal: bool
    server_args: tuple[str, ...]
    logs: Path
    """The step's own folder."""

    @property
    def is_before_ampere(self) -> bool:
        """Such a card has neither bfloat16 nor an attention kernel that reads FP8."""
        return any(card.capability < (8, 0) for card in self.cards)


def find_cards() -> tuple[Card, ...]:
    import torch  # Not in the first process, whose CUDA context would take memory.

    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return tuple(
        Card(number, card.name, card.total_memory, (card.major, card.minor))
        for number, card in enumerate(found)
    )


def devices(
    host: Host, stand_in: str = "the CPU"
) -> Iterator[tuple[str, "torch.device"]]:
    """One card of each kind, as the current device. With no card, the CPU."""
    import torch

    if not host.cards:
        yield stand_in, torch.device("cpu")
    for card in {card.name: card for card in reversed(host.cards)}.values():
        with torch.cuda.device(card.number):
            yield card.name, torch.device("cuda", card.number)
