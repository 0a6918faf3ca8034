# SPDX-License-Identifier: Apache-2.0
"""Check the fork on this GPU, and print the tables of docs/design/performance.md.

The kernel step needs only torch with CUDA, NumPy and nvcc. The rest need `make setup`.
"""

import argparse
import subprocess
import sys
from importlib.util import find_spec

import torch

from benchmarks.tables import print_table
from tools.gpu_check import kernel, older_draw

STEPS = ("kernel", "tests", "serving", "validation")
_NO_GPU = (
    "torch sees no CUDA device, so nothing was checked. To try the serving and "
    "validation steps on the CPU: python -m tools.gpu_check --tiny"
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.gpu_check", description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, help="default: all")
    parser.add_argument(
        "--tiny",
        action="store_true",
        help="serving and validation alone, at a size that a CPU can run",
    )
    parser.add_argument(
        "server_args", nargs="*", metavar="-- ARG", help="passed to `vllm serve`"
    )
    return parser.parse_args()


def choose_steps(asked: list[str] | None, tiny: bool) -> list[str]:
    steps = asked or list(STEPS[2:] if tiny else STEPS)
    if not torch.cuda.is_available():
        if not tiny or {"kernel", "tests"} & set(steps):
            sys.exit(_NO_GPU)
        print("There is no GPU. These figures show only that the steps run.\n")
    # In a bare checkout, `vllm` is a namespace package of the fork's own files.
    package = find_spec("vllm")
    if (package is None or package.origin is None) and steps != ["kernel"]:
        if asked or tiny:
            sys.exit("vLLM is not installed, so only `--steps kernel` can run.")
        print("vLLM is not installed, so only the kernel is checked.\n")
        return ["kernel"]
    return steps


def check_kernel() -> bool:
    device = torch.device("cuda", 0)
    agrees = all(
        [kernel.agrees_with_the_cpu(device), older_draw.agrees_with_the_card()]
    )
    print(f"\nThe draw on {torch.cuda.get_device_name(device)}, in ms:\n")
    print_table(*kernel.time_steps(device))
    torch.cuda.empty_cache()
    return agrees


def run_tests() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "tests/v1"]
    return subprocess.run(command, cwd=kernel.ROOT).returncode == 0


def main() -> None:
    args = parse_arguments()
    steps, passed = choose_steps(args.steps, args.tiny), {}
    if "kernel" in steps:
        passed["kernel"] = check_kernel()
    if "tests" in steps:
        passed["tests"] = run_tests()
    if {"serving", "validation"} & set(steps):
        from tools.gpu_check import model, throughput

        size = model.TINY if args.tiny else model.FULL
        passed |= throughput.measure(steps, size, args.server_args)
    for step, has_passed in passed.items():
        print(f"{step}: {'passed' if has_passed else 'FAILED'}")
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
