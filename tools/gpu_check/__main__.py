# SPDX-License-Identifier: Apache-2.0
"""Check the fork on this machine's GPUs. docs/reference/building.md has the steps."""

import argparse
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

from tools.gpu_check.host import GIB, ROOT, Host
from tools.gpu_check.isolation import Crashed, call_apart
from tools.gpu_check.outcomes import Outcome, conclude, skipped

STEPS = {
    "kernel": "kernel:check",
    "older-draw": "older_draw:check",
    "measuring": "measuring:check",
    "tests": "suite:check",
    "serving": "deployments:default",
    "validation": "validation:speed",
    "full-memory": "validation:at_full_memory",
    "speculation": "deployments:speculation",
    "tensor-parallel": "deployments:tensor_parallel",
    "fp8-kv-cache": "deployments:fp8_kv_cache",
    "no-waits": "deployments:no_waits",
}
_WITHOUT_VLLM = "kernel", "older-draw"
_STEP_SECONDS = 3600


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.gpu_check", description=__doc__)
    parser.add_argument(
        "--steps", nargs="+", choices=STEPS, default=STEPS, help="default: all"
    )
    parser.add_argument(
        "--tiny", action="store_true", help="rehearse, at a size that a CPU can run"
    )
    parser.add_argument(
        "--logs", type=Path, default=ROOT / "build/gpu-check", help="the servers' logs"
    )
    parser.add_argument(
        "server_args", nargs="*", metavar="-- ARG", help="passed to `vllm serve`"
    )
    return parser.parse_args()


def run_step(name: str, host: Host) -> Outcome:
    if not host.cards and not host.is_rehearsal:
        return skipped("torch sees no CUDA device; `--tiny` rehearses on the CPU")
    # In a bare checkout, `vllm` is a namespace package of the fork's own files.
    package = find_spec("vllm")
    if name not in _WITHOUT_VLLM and (package is None or package.origin is None):
        return skipped("vLLM is not installed: run `make setup`")
    print(f"==> {name}", flush=True)
    host.logs.mkdir(parents=True, exist_ok=True)
    try:
        outcome = call_apart(
            f"tools.gpu_check.{STEPS[name]}", host, seconds=_STEP_SECONDS
        )
    except Crashed as crash:
        outcome = Outcome([str(crash)])
    if outcome.problems and any(host.logs.iterdir()):
        outcome.notes.append(f"see {host.logs}")
    return outcome


def main() -> int:
    args = parse_arguments()
    for ending in signal.SIGTERM, signal.SIGHUP:  # So that these stop the servers too.
        signal.signal(ending, signal.default_int_handler)
    try:
        cards = call_apart("tools.gpu_check.host:find_cards", seconds=_STEP_SECONDS)
    except Crashed as crash:
        sys.exit(f"The cards could not be listed, so nothing was checked: {crash}")

    outcomes = {
        name: skipped("interrupted" if name in args.steps else "not asked for")
        for name in STEPS
    }
    is_interrupted = False
    try:
        for name in filter(args.steps.__contains__, STEPS):
            host = Host(cards, args.tiny, tuple(args.server_args), args.logs / name)
            outcomes[name] = run_step(name, host)
    except KeyboardInterrupt:
        is_interrupted = True
    names = ", ".join(f"{card.name} ({card.memory / GIB:.0f} GiB)" for card in cards)
    print(f"\nOn {names or 'the CPU'}:\n")
    return conclude(outcomes, args.tiny) or is_interrupted


if __name__ == "__main__":
    sys.exit(main())
