# SPDX-License-Identifier: Apache-2.0
"""The engine's tests, which use CUDA wherever torch sees it."""

import subprocess
import sys
from xml.etree import ElementTree

from tools.gpu_check.host import ROOT, Host
from tools.gpu_check.outcomes import Outcome


def check(host: Host) -> Outcome:
    tests = "tests/v1/sample/test_no_sync.py" if host.is_rehearsal else "tests/v1"
    report = host.logs.resolve() / "junit.xml"
    report.unlink(missing_ok=True)
    options = "-q", "-rfEs", "-m", "not slow", f"--junitxml={report}"
    run = subprocess.run([sys.executable, "-m", "pytest", *options, tests], cwd=ROOT)
    problems = [f"pytest ended with status {run.returncode}"] if run.returncode else []
    if not report.exists():
        return Outcome(problems)
    (suite,) = ElementTree.parse(report).iter("testsuite")
    total, failed, errors, skips = (
        int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")
    )
    passed = total - failed - errors - skips
    counts = f"{passed} tests passed, {failed + errors} failed, {skips} skipped"
    return Outcome(problems or ([] if passed else ["no test ran"]), [counts])
