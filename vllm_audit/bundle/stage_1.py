# SPDX-License-Identifier: Apache-2.0
"""Has the fork replay a bundle's artifacts. The auditor may not import it."""

import json
import shutil
import subprocess
import sysconfig
import tempfile

from vllm_audit.bundle.answer import Basis
from vllm_audit.bundle.archive import RECORDS, Archive, BadBundle
from vllm_audit.bundle.review import Review


def replay_artifacts(archive: Archive, review: Review) -> bool:
    """False if the fork is not installed beside the auditor, or gives no verdicts."""
    command = shutil.which("vllm", path=sysconfig.get_path("scripts"))
    if command is None:
        return False
    with tempfile.TemporaryFile() as records, archive.open(RECORDS) as source:
        shutil.copyfileobj(source, records)
        records.seek(0)
        check = command, "validate", "check", "-", "--json", "--stages", "replay"
        done = subprocess.run(check, stdin=records, capture_output=True, check=False)
    lines = (json.loads(t) for t in done.stdout.splitlines() if t.startswith(b"{"))
    results = {line["line"]: line for line in lines if "line" in line}
    for line, row in enumerate(review.rows if results else (), 1):
        if not row.is_contract or row.digest is None:
            continue
        fresh = results.get(line, {})
        claims_mismatch = row.awaits_stage_1 and row.reason == "replay_mismatch"
        is_unproved = claims_mismatch and fresh.get("verdict") == "honest"
        if fresh.get("digest") != row.digest or is_unproved:
            raise BadBundle(f"Answer {line} is not the one that was judged.")
        if row.awaits_stage_1 and fresh["verdict"] == "fraud":
            row.basis = Basis.REPLAY
    return bool(results)
