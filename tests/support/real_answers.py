# SPDX-License-Identifier: Apache-2.0
"""Real answers of Gonka's engines. tests/verify/fixtures/README.md has their source."""

import json
import lzma
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/verify/fixtures/seeded.jsonl"
# All 25, for a checkout that has them beside it.
ALL = ROOT.parent / "shared/noise/seeded.jsonl.xz"


def read_answers(path):
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as lines:
        return list(map(json.loads, lines))
