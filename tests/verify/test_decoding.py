# SPDX-License-Identifier: Apache-2.0
"""A small body takes a quicker decoder, which must read it as a large one is read."""

import pytest

from vllm_verify.wire import document
from vllm_verify.wire.document import RepeatingObject, decode_document

NUMBERS = [
    *("-0", "-0.0", "1E2", "1e999", "5e-324", "2e-999", "0.1000000000000000055511"),
    *(
        str(sign * 2**bits + step)
        for sign in (1, -1)
        for bits in (63, 64)
        for step in (-1, 0)
    ),
    *("9" * 20, "9" * 21, "-" + "9" * 20, "0." + "3" * 398, "0." + "3" * 399),
    *("0e" + "0" * 399, "NaN", "-Infinity"),
]
STRINGS = [r'"\ud800"', r'"\ud83d\ude00"', r'"\u0000\"\\"', '"\x7fé"']


@pytest.mark.parametrize("value", NUMBERS + STRINGS, ids=lambda text: ascii(text[:24]))
def test_size_does_not_change_a_value(value, monkeypatch):
    body = f'{{"a": [{value}]}}'.encode()
    small = decode_document(body)
    monkeypatch.setattr(document, "_MAX_QUICK_BYTES", 0)
    assert repr(small) == repr(decode_document(body))


@pytest.mark.parametrize("before", ["", " ", "[", '{"a":', "[0,"])
def test_a_long_number_is_not_read_exactly(before):
    def read(number):
        after = {"[": "]", "{": "}"}.get(before[:1], "")
        return repr(decode_document(f"{before}{number}{after}".encode()))

    assert "nan" in read(f"0.{'3' * 399}")
    assert "nan" in read(f"-{'1' * 133}.{'3' * 132}e+{'0' * 132}")
    assert "1e+21" in read("9" * 21) and "-1e+20" in read("-" + "9" * 20)


@pytest.mark.parametrize("last", [b"2", rb'"\"\""', rb'"\u0022\u0022"'])
def test_a_repeated_name_is_noticed_whatever_the_values(last):
    (inner,) = decode_document(rb'[{"a": 1, "\u0061": %b}]' % last)
    assert isinstance(inner, RepeatingObject)
