# SPDX-License-Identifier: Apache-2.0
# ruff: noqa: SIM905 (a word list reads better as one string)
"""Seeded inputs on which two implementations are likely to disagree."""

import decimal
import json
import random
import re
from pathlib import Path

from tests.support.documents import honest_body, streamed
from tools.conformance.document_vectors import DOCUMENTS
from vllm.v1.sample.deterministic_utils import DrawRule
from vllm_verify.wire.request import SAMPLING_FIELDS

FIXTURES = sorted(Path(__file__).with_name("fixtures").glob("artifact-*.json"))

NUMBERS = [
    *"0 -0 -0.0 1 -1 2 3 7 20 64 257 3.0 30e-1 0.3E1 0.7 0.70 7e-1 0.9 1e-7".split(),
    *"0.01 2.0000000000000001 2.000000000000001 5e-324 2e-324 1e308 1e999".split(),
    *"-1e999 1e-999 NaN Infinity -Infinity 9007199254740991 9007199254740993".split(),
    *"9007199254740992.0 9223372036854775807 9223372036854775808".split(),
    *"9223372036854776000 -9223372036854775808 -9223372036854775809".split(),
    *"-9223372036854775808.0 9.223372036854775807e18 100000000000000000000".split(),
    *("1" + "0" * n for n in (308, 309, 400, 5000)),
    *("3." + "0" * n for n in (398, 399)),
]
STRINGS = [
    *("", "tail", "-inf", "inf", "1.0.0", "1.1.0", "replay", "stop", "007", "999"),
    *("7\n", " 7", "1_0", "0x10", "\u0667", "\ud800", "\udc00\ud800", "\U0001f600"),
    *("\0", "\ufffd", "\uffff", '"', "\\", '\\"[{', "\u212a", "\u0130", "a" * 300),
    *(
        ".7",
        "7.",
        "+7",
        "0-7",
        "7.00",
        "\x1c7",
        "\u30007",
        "1e_0",
        "assistant",
        "ab" * 32,
    ),
]
OTHER_VALUES = (
    "null",
    "null",
    "true",
    "false",
    "[]",
    "{}",
    "[null]",
    "[{}]",
    '["replay"]',
)
NAMES = [
    *SAMPLING_FIELDS,
    *"n seed max_tokens max_completion_tokens model stages per_position".split(),
    *"usage artifact artifact_offset finish_reason contract_version positions".split(),
    *"reasoning reasoning_content refusal tool_calls function index tail setup".split(),
    *"object role type token_ids prompt_token_ids error events parsed id".split(),
    *"provider_specific_fields annotations message delta profile stream".split(),
]
BYTES = [
    *(bytes([byte]) for byte in b'"\\,:[]{}0-+.eE \t\r\x0c\0\x1f\x7f\x80\xff'),
    *(
        b"\\u",
        b"\\ud83d",
        b"\\ude00",
        b"\\uD83D\\uDE00",
        b"\\u+123",
        b"\\u1_23",
        b"\\/",
    ),
    *(b"\xef\xbb\xbf", b"\xed\xa0\x80", b"\xc0\x80", b"\xf4\x90\x80\x80", b"\xc2\xa0"),
]


class Raw(str):
    """JSON text, written as it is."""


class Members(list):
    """An object, as [name, value] pairs that may repeat a name."""


def documents(seed, count):
    """Yield a name and a body: a real or sample one, damaged in a few places."""
    rng = random.Random(seed)
    real = [path.read_text() for path in FIXTURES]
    samples = [d for d in DOCUMENTS if isinstance(d.body, dict)]
    honest = [json.dumps(d.body) for d in samples if d.outcome == "honest"]
    others = [json.dumps(d.body) for d in samples if d.outcome != "honest"]
    for index in range(count):
        (source,) = rng.choices([real, honest, others], [1, 9, 6])
        tree = _as_tree(rng.choice(source))
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            _damage(rng, tree)
        body = _write(tree).encode()
        if rng.random() < 0.15:
            at = rng.choice([0, len(body), *rng.choices(range(len(body)), k=10)])
            body = body[:at] + rng.choice(BYTES) + body[at + rng.randrange(2) :]
        yield f"seed {seed}, document {index}", body


def damaged_json(value, seed, count):
    """Yield a name and JSON text, damaged in one place."""
    rng = random.Random(seed)
    for index in range(count):
        tree = _as_tree(json.dumps(value))
        _damage(rng, tree)
        yield (
            f"seed {seed}, text {index}",
            _write(tree).encode(errors="replace").decode(),
        )


def event_streams(chunks, seed, count):
    """Yield a name and raw events, damaged in their JSON or in their lines."""
    rng = random.Random(seed)
    splices = [
        *("\n", "\n\n", "\r", "\r\n", " ", "\t", "\ufeff", "\u2028", ":", "data:"),
        *("data\n", "id: 1\n", "id: \0\n", "retry: 5\n", "retry: x\n", "event:\n"),
        *("event: message\n", "event: thread.a\n", "data: [DONE]\n\n", ",{}", "]", '"'),
        (
            'data: {"object":"chat.completion.chunk","choices":[{"index":0,"delta":'
            '{"content":"!"}}]}\n\n'
        ),
    ]
    for index in range(count):
        tree = _as_tree(json.dumps(chunks))
        changes_json = rng.random() < 0.6
        if changes_json:
            _damage(rng, tree)
        events = [f"data: {_write(chunk)}\n\n" for chunk in tree]
        text = "".join(events) + rng.choice(["data: [DONE]\n\n"] * 3 + [""])
        for _ in range(0 if changes_json else rng.choice([1, 1, 2])):
            at = rng.choice([m.end() for m in re.finditer(r"^|$|data:|},", text, re.M)])
            splice = rng.choice([rng.choice(splices)] * 4 + [""])
            text = text[:at] + splice + text[at + (not splice) :]
        yield f"seed {seed}, stream {index}", text.encode(errors="replace").decode()


def _as_tree(text):
    return json.loads(text, object_pairs_hook=lambda p: Members(map(list, p)))


def _containers(value):
    """Every container, but only a few of each list, lest positions crowd out all."""
    if isinstance(value, list):
        yield value
        children = [v for _, v in value] if isinstance(value, Members) else value[-4:]
        for child in children:
            yield from _containers(child)


def _damage(rng, tree):
    target = rng.choice(list(_containers(tree)))
    anywhere = rng.randint(0, len(target))
    is_object = isinstance(target, Members)
    if not target or rng.random() < 0.15:
        name, value = rng.choice(NAMES + STRINGS[:16]), _odd_value(rng, None)
        target.insert(anywhere, [name, value] if is_object else value)
        return
    at, action = rng.randrange(len(target)), rng.randrange(8)
    if action == 0:
        del target[at]
    elif action == 1:
        rng.shuffle(target)
    elif not is_object:
        target.insert(anywhere, target[at] if action < 6 else _odd_value(rng, None))
    else:
        name, value = target[at]
        if action == 2:
            target.insert(anywhere, [name, _odd_value(rng, value)])
        elif action == 3:
            target.insert(anywhere, [_respelled(rng, name), value])
        elif action == 4:
            target[at] = [_respelled(rng, name), value]
        else:
            target[at] = [name, _odd_value(rng, value)]


def _respelled(rng, name):
    escaped = "".join(f"\\u{ord(c):04X}" if ord(c) < 2**16 else c for c in name)
    folded = name.translate({ord("s"): "\u017f", ord("k"): "\u212a"})
    dotted = name.replace("i", rng.choice("\u0130\u0131"))
    if isinstance(name, Raw):
        return name
    return rng.choice([Raw(f'"{escaped}"'), name.upper(), name.title(), folded, dotted])


def _odd_value(rng, old):
    kind = rng.randrange(6)
    if kind < 2 and type(old) in (int, float):
        return rng.choice([Raw(f"{old}e0"), str(old), old + 1, float(old), [old]])
    if kind < 2 and type(old) is str:
        return _respelled(rng, old) if kind else old + rng.choice(["0", "1", "e1"])
    if kind < 4:
        number = rng.choice(NUMBERS)
        return (
            number if rng.random() < (0.8 if type(old) is str else 0.2) else Raw(number)
        )
    return rng.choice(STRINGS) if kind == 4 else Raw(rng.choice(OTHER_VALUES))


def _write(value):
    if isinstance(value, Members):
        return "{" + ",".join(f"{_write(n)}:{_write(v)}" for n, v in value) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_write, value)) + "]"
    return value if isinstance(value, Raw) else json.dumps(value)


def damaged_positions(seed, count):
    """Yield a name and a body, with a few bytes changed in and around its positions."""
    rng = random.Random(seed)

    def logprob():
        value = rng.choice([-1, -1, -1, 0, 1]) * 10 ** rng.uniform(
            -3, rng.choice([1, 9])
        )
        spec = rng.choice([".6f", ".6f", f".{rng.randrange(10)}f", "", ".3e"])
        return "-inf" if rng.random() < 0.05 else format(value, spec)

    def listing():
        digits = rng.choice([1, 2, 6, 6, 7, 7, 7, 8])
        ids = [rng.randrange(10**digits) for _ in range(rng.choice([1, 2, 3, 9]))]
        return {**{str(key): logprob() for key in ids}, str(ids[0]): "-0.000000"}

    rules = {"top_k": 3}, {"top_p": 0.9}, {"temperature": 0}, {"top_k": 9, "min_p": 0.1}
    splices = [
        *BYTES,
        b"",
        b"NaN",
        b"tail",
        b'"tail":"-1",',
        b'"1":"-2.5",',
        b"/",
        b"9",
    ]
    for index in range(count):
        body = honest_body([listing() for _ in range(3)], **rng.choice(rules))
        body["stages"] = rng.choice([None, None, ["distance"]])
        position = rng.choice(body["response"]["choices"][0]["artifact"]["positions"])
        if rng.random() < 0.2:
            position["token"] = rng.choice([*position["logprobs"], "5"])
        elif rng.random() < 0.1:
            masked = dict.fromkeys(position["logprobs"], "-inf")
            position["logprobs"] = rng.choice([masked, {"1": "-1", "tail": "-1"}])
        data = json.dumps(
            rng.choice([body, streamed(body, rng.choice([2, 3, 4]))]),
            sort_keys=rng.random() < 0.3,
            indent=rng.choice([None, None, "\t"]),
            separators=rng.choice([(",", ":"), (", ", ": "), (" ,\r", " :")]),
        ).encode()
        for _ in range(rng.choice([0, 1, 1, 2])):
            marks = [m.start() for m in re.finditer(rb'"[-0-9]|positions|token"', data)]
            at = rng.choice(marks) + rng.randrange(12)
            splice = rng.choice([rng.choice(splices), b"%d" % rng.randrange(10)])
            data = data[:at] + splice + data[at + rng.randrange(2) :]
        yield f"seed {seed}, body {index}", data


def positions(count):
    """Yield a name, logprobs and a rule, over the whole range of the grammar."""
    rng = random.Random(0)
    for index in range(count):
        make = _exp_probe if index % 3 == 0 else _extreme_position
        yield f"position {index}", *make(rng)


def _exp_probe(rng):
    """The second token's probability is exp(x) itself, and min_p sits on or beside
    it, so the last digit of exp decides whether the token is kept."""
    context = decimal.Context(prec=10)
    x = f"-{24 * 95 ** rng.random():.9e}"
    edge = context.exp(decimal.Decimal(x))
    min_p = rng.choice([edge, context.next_plus(edge)])
    return {"1": "0", "2": x}, DrawRule("1", min_p=str(min_p))


def _extreme_position(rng):
    scale = rng.choice([0, 0, 0, -10, 3, 6, -980, 980])

    def number(scale, spread):
        alphabet = rng.choice(["0123456789", "09", "05", "0"])
        digits = "".join(rng.choices(alphabet, k=rng.choice([1, 6, 9, 10, 11, 23])))
        text = f"{rng.randrange(10)}.{digits}e{scale + rng.randint(-spread, 1)}"
        if rng.random() < 0.01:
            text = re.sub(r"[.e]", rng.choice(["", "..", "E+", "-"]), text, count=1)
        return text

    # Around 2302600, exp leaves the normal range and then reaches 0.
    special = "-inf", "0", "-0e-999", "-1"
    logprobs = {
        str(rng.randrange(10 ** rng.randint(1, 10))): rng.choice(
            [
                rng.choice(special),
                f"-{rng.uniform(2302575, 2302607):.3f}",
                number(scale, 2),
                *["-" + number(scale, rng.choice([1, 12]))] * 4,
            ]
        )
        for _ in range(rng.choice([1, 2, 3, 5, 12, 40]))
    }
    return logprobs, DrawRule(
        rng.choice(["1", number(0, 1), number(scale, 1), number(scale, 1)]),
        rng.choice([None, None, "1", "-1", number(-2, 0)]),
        rng.choice([None, -1, rng.randint(1, len(logprobs))]),
        rng.choice([None, None, "-1", number(-2, 3), number(-990, 5)]),
    )
