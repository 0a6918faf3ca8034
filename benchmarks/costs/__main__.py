# SPDX-License-Identifier: Apache-2.0
"""Prints what checking costs, each figure as a ratio to a peer in the same run."""

import argparse
from importlib import import_module

from benchmarks.tables import print_table

_PARTS = "judging", "references", "gateway", "pages", "commands"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_PARTS, nargs="+", default=_PARTS)
    parts = (import_module(f"{__package__}.{n}") for n in parser.parse_args().only)
    rows = (row for part in parts for row in part.rows())
    print_table(
        ("Job", "Measured", "Target", "Met"),
        ((*row[:-1], "Yes" if row.is_met else "No") for row in rows),
    )


if __name__ == "__main__":
    main()
