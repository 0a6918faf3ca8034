# SPDX-License-Identifier: Apache-2.0
"""How soon the gateway names each fault of serving, and that it names none wrongly.

python -m benchmarks.serving_faults faults swap honest
"""

import argparse
import random
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tests.support import faults
from tests.support.auditor import Auditor
from tests.support.habits import NO_EVIDENCE, Habit, watching
from tests.support.servers import LARGER_MODEL, NO_FLAG, Server, serve
from tests.support.traffic import COMMON_SAMPLING

Json = dict[str, Any]
_MOST_ANSWERS, _AT_ONCE = 20, 20
_EVIDENCE = {"ids": {}, "text": NO_EVIDENCE}
_FAULTS = {
    "system": (faults.without_system, "drops the system turn"),
    "turns": (faults.last_turn_only, "drops the oldest turns"),
    "reasoning": (faults.without_reasoning, "drops earlier reasoning"),
    "cut": (faults.cut_from_the_front, "from the front"),
    "switch": (faults.without_switch, "ignores `reasoning_effort`"),
    "question": (faults.other_question, "another question"),
}
_WEATHER = {"name": "weather", "parameters": {"type": "object"}}
_OTHER_FIELDS: tuple[Json, ...] = (
    *({}, {}, {}, {}, {"stop": ["."]}, {"temperature": 1.4}),
    {"n": 2, "temperature": 0.7},
    {"presence_penalty": 0.8, "frequency_penalty": 0.4},
    {"repetition_penalty": 1.2},
    {"reasoning_effort": "none"},
    {"thinking": {"type": "disabled"}},
    {"response_format": {"type": "json_object"}},
    {"tools": [{"type": "function", "function": _WEATHER}]},
)
_ENDINGS = "", "", "", " Réponds en français.", " 用中文回答。", " Use emoji 🎉."


def ask(auditor: Auditor, name: str, requests: list[Json]) -> Json:
    """The provider, once they have their verdicts."""
    before, gateway = auditor.provider(name), Server(f"{auditor.url}/{name}")
    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(gateway.chat, requests))
    done = sum(before[verdict] for verdict in ("honest", "fraud", "inconclusive"))
    return auditor.checked(name, done + len(requests))


def app_requests(model: str, seed: str) -> Iterator[Json]:
    fields = {"max_tokens": 24, "temperature": 0.7, "reasoning_effort": "none"}
    for turns in faults.chats(seed, _MOST_ANSWERS):
        yield {"model": model, "messages": turns, **fields}


def varied_request(model: str, rng: random.Random) -> Json:
    (turns,) = faults.chats(str(rng.random()), 1)
    turns[-1]["content"] += rng.choice(_ENDINGS)
    request = {"model": model, "max_tokens": rng.randint(4, 24)}
    request["messages"] = rng.choice((turns, turns[::3], turns[::3], turns[3:]))
    return request | rng.choice(COMMON_SAMPLING) | rng.choice(_OTHER_FIELDS)


@contextmanager
def gateway_for(habits: dict[str, Habit], reference: Server) -> Iterator[Auditor]:
    options = f"--provider=direct={reference.url}/v1", f"--reference={reference.url}"
    with (
        TemporaryDirectory() as folder,
        watching(Path(folder), habits, *options) as auditor,
    ):
        yield auditor


def name_faults(server: Server) -> None:
    cases = {
        f"{fault}-{evidence}": (Habit(server, overrides, rewrite=rewrite), words)
        for fault, (rewrite, words) in _FAULTS.items()
        for evidence, overrides in _EVIDENCE.items()
    }
    cases["stray-text"] = (
        Habit(server, NO_EVIDENCE, faults.with_stray_word),
        "rules out",
    )
    with gateway_for({n: case[0] for n, case in cases.items()}, server) as auditor:
        for name, (_, words) in cases.items():
            for request in app_requests(server.model, name):
                found = ask(auditor, name, [request])
                named = [own for own in found["findings"] if words in own["detail"]]
                if any(own["is_real"] or "switch" in name for own in named):
                    break
            details = [own["detail"] for own in found["findings"]]
            print(name, found["answers"], found["state"], details, flush=True)


def swap(server: Server) -> None:
    with serve(*faults.SERVER_ARGS, model=LARGER_MODEL, env=NO_FLAG) as real:
        habits = {name: Habit(server, own) for name, own in _EVIDENCE.items()}
        habits["text-short"] = Habit(server, NO_EVIDENCE, faults.without_cached)
        with gateway_for(habits, real) as auditor:
            for name in habits:
                ever = set()
                for number, request in enumerate(app_requests(real.model, name)):
                    request["temperature"] *= number % 2
                    found = ask(auditor, name, [request])
                    ever |= {own["kind"] for own in found["findings"]}
                print(name, found["state"], "ever found:", ever, flush=True)


def watch_honest(auditor: Auditor, model: str, name: str, count: int) -> None:
    rng = random.Random(f"{name} {auditor.provider(name)['answers']}")
    ever, states = Counter[tuple[str, bool]](), Counter[str]()
    for _ in range(count // _AT_ONCE):
        requests = [varied_request(model, rng) for _ in range(_AT_ONCE)]
        for request in requests[::2] if name == "direct" else ():
            request["stream"] = True
        found = ask(auditor, name, requests)
        ever.update((own["kind"], own["is_real"]) for own in found["findings"])
        states[found["state"]] += 1
    print(name, found["answers"], states, "(kind, is_real):", ever, flush=True)


def honest_habits(server: Server) -> dict[str, Habit]:
    return {
        "text": Habit(server, NO_EVIDENCE),
        "text-short": Habit(server, NO_EVIDENCE, faults.without_cached),
    }


def honest(server: Server) -> None:
    with gateway_for(honest_habits(server), server) as auditor:
        for name, count in ("direct", 500), ("text", 400), ("text-short", 100):
            watch_honest(auditor, server.model, name, count)


def main() -> None:
    parts = {"faults": name_faults, "swap": swap, "honest": honest}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    chosen = parser.parse_args().parts
    with serve(*faults.SERVER_ARGS, env=NO_FLAG) as server:
        for part in chosen:
            parts[part](server)


if __name__ == "__main__":
    main()
