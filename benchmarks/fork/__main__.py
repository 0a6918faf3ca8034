# SPDX-License-Identifier: Apache-2.0
"""The fork's speed on a CPU, in CPU time. For a GPU, run `make gpu-check`."""

import argparse
from importlib import import_module

_NAMES = {
    "serving": "serving with `inference_id`, beside stock",
    "sizes": "the size of an artifact",
    "validating": "validating under each common setting, beside stock prompt logprobs",
    "api": "the API process's part of a validation",
    "prefills": "validating beside generating, and its effect on another stream",
    "draw": "the native replay, beside `decimal`",
    "bodies": "the longest answers, and bodies that are refused",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.fork",
        description=__doc__,
        epilog="\n".join(f"{name:12}{job}" for name, job in _NAMES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.names) - set(_NAMES):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in args.names or _NAMES:
        import_module(f"benchmarks.fork.{name}").run(args.rounds)


if __name__ == "__main__":
    main()
