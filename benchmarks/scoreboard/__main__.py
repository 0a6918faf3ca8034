# SPDX-License-Identifier: Apache-2.0
"""What the gateway, with no option, says of real engines that are honest or cheat.

It needs llama.cpp's `llama-server` and `llama-quantize` on the path. conda-forge has
both, but a build for your own CPU is far quicker. Each row is kept in --cache with its
answers, so a run that was stopped goes on. Delete a row's file to measure it again.
"""

import argparse
import json
import re
import shutil
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.scoreboard import peers
from benchmarks.scoreboard.engines import Engine, LlamaCpp, Vllm
from benchmarks.scoreboard.picture import save_picture
from benchmarks.scoreboard.purchase import ACCUSED, Gateway, Provider, Reading, gateway
from benchmarks.scoreboard.rows import SMALLER, Row, rows_of
from benchmarks.tables import print_table
from tests.support.servers import Json, Server

HEADER = (
    *("Model", "Provider", "State", "Billed until then: output + prompt tokens"),
    *("Error (interval)", "token-difr: greedy tokens that match"),
    *("Tape: answers that fail (tokens off)", "Similarity: answers that fail (mean)"),
)
_NOTE = "* Real engines, with this benchmark's own proxy or rounding as the fault."


def measure(model: str, rows: list[Row], cache: Path, most: int) -> None:
    """An engine runs from the first row that needs it until the last."""
    names = [_slug(row) for row in rows]
    with ExitStack() as stack:
        validates = any(row.is_fork for row in rows)
        reference = stack.enter_context(Vllm(model).serve(model, cache, validates))
        servers: dict[Engine, Server] = {Vllm(model): reference}
        stops: dict[Engine, ExitStack] = {}
        gateways: dict[bool, Gateway] = {}
        for number, row in enumerate(rows):
            print(f"Measuring {model}: {row.name}", file=sys.stderr, flush=True)
            for engine in set(row.engines) - servers.keys():
                stops[engine] = stack.enter_context(ExitStack())
                servers[engine] = stops[engine].enter_context(
                    engine.serve(model, cache)
                )
            if row.is_fork not in gateways:
                starting = gateway(names, reference, row.is_fork)
                gateways[row.is_fork] = stack.enter_context(starting)
            engines = [servers[engine] for engine in row.engines]
            provider = Provider(partial(row.answer, *engines), engines[0])
            until = (*ACCUSED, "ok") if row.is_honest else ACCUSED
            found = gateways[row.is_fork].buy(_slug(row), provider, model, until, most)
            for engine in stops.keys() - {
                e for r in rows[number + 1 :] for e in r.engines
            }:
                stops.pop(engine).close()
            is_stock = isinstance(row.engines[0], Vllm) and not row.is_fork
            found["peers"] = peers.cells(found["records"], reference, is_stock)
            _path(cache, model, row).write_text(json.dumps(found))


def _slug(row: Row) -> str:
    return "-".join(re.findall(r"\w+", row.name.lower()))


def _path(cache: Path, model: str, row: Row) -> Path:
    return cache / f"{Path(model).name}-{_slug(row)}.json"


def _cells(found: Json) -> list[str]:
    entry, readings = found["provider"], [Reading(*each) for each in found["readings"]]
    last, state = readings[-1], f"`{entry['state']}`"
    first = next(own for own in readings if own.state == last.state)
    until = last if last.state == "unchecked" else first
    if real := [each["kind"] for each in entry["findings"] if each["is_real"]]:
        state += f" ({', '.join(real)})"
    passed = dict.fromkeys(own.state for own in readings)
    if earlier := [own for own in passed if own not in ("unchecked", last.state)]:
        state += f", after `{'` and `'.join(earlier)}`"
    error = entry["error_nats"]
    return [
        state,
        f"{until.output_tokens:,} + {until.prompt_tokens:,}",
        "{estimate:.2f} ({low:.2f} to {high:.2f})".format(**error) if error else "none",
        *found["peers"],
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.scoreboard", description=__doc__
    )
    parser.add_argument(
        "--model", action="append", choices=SMALLER, help="Default: all."
    )
    parser.add_argument(
        "--rows", default="", help="Only those that match this pattern."
    )
    parser.add_argument("--most", type=int, default=1280, help="Output tokens a row.")
    parser.add_argument("--cache", type=Path, default=Path("build/scoreboard"))
    parser.add_argument("--picture", type=Path, default=Path("docs/scoreboard.png"))
    args = parser.parse_args(argv)
    args.cache.mkdir(parents=True, exist_ok=True)
    board: dict[tuple[str, str], Json] = {}
    for model in args.model or SMALLER:
        rows = [row for row in rows_of(model) if re.search(args.rows, row.name)]
        if left := [row for row in rows if not _path(args.cache, model, row).exists()]:
            engines = (engine for row in left for engine in row.engines)
            if LlamaCpp in map(type, engines) and not shutil.which("llama-server"):
                parser.error("llama-server is not on the path. See --help.")
            measure(model, left, args.cache, args.most)
        for row in sorted(rows, key=lambda row: not row.is_honest):
            found = json.loads(_path(args.cache, model, row).read_text())
            board[Path(model).name, row.name] = found
    if not board:
        parser.error(f"No row matches {args.rows}.")
    print_table(HEADER, ([*names, *_cells(found)] for names, found in board.items()))
    print(_NOTE)
    save_picture({key: found["provider"] for key, found in board.items()}, args.picture)


if __name__ == "__main__":
    main()
