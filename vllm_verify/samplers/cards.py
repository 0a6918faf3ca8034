# SPDX-License-Identifier: Apache-2.0
"""How many threads each NVIDIA card holds at once."""

# By the threads of one multiprocessor: how many multiprocessors a card has.
_MULTIPROCESSORS = {
    2048: {
        "B200": 148,
        "H100, H200, H800": 132,
        "H100 PCIe": 114,
        "A100, A800": 108,
        "V100": 80,
        "H20": 78,
        "A30": 56,
    },
    1536: {
        "RTX PRO 6000": 188,
        "RTX 5090": 170,
        "L40, L40S, RTX 6000 Ada": 142,
        "RTX 4090": 128,
        "RTX 4090 D": 114,
        "L20": 92,
        "A40, RTX A6000, RTX 5080": 84,
        "RTX 3090": 82,
        "A10G": 80,
        "A10": 72,
        "L4": 58,
    },
    1024: {"T4": 40},
}

COMMON = sorted(
    {each * n for each, cards in _MULTIPROCESSORS.items() for n in cards.values()},
    reverse=True,
)
# Multiprocessors come in pairs. The fewest are in the smallest slice of an A100.
ALL = range(2**19, 14 * 2048 - 1, -1024)
