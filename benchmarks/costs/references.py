# SPDX-License-Identifier: Apache-2.0
"""What the reference is sent and sends: for a long prompt, `n`, and a timeout."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.costs import Row
from tests.support.toy_reference import Audited, ToyReference, audited

_LONG, _ANSWER = 50_000, 100


@contextmanager
def _started(server: ToyReference, settings: str = "") -> Iterator[Audited]:
    with (
        tempfile.TemporaryDirectory() as folder,
        audited(Path(folder), server, settings) as own,
    ):
        yield own


def _peak_mib(own: Audited) -> float:
    files = (Path(f"/proc/{each.pid}/status") for each in own.auditor.processes())
    peaks = (file.read_text().partition("VmHWM:")[2].split()[0] for file in files)
    return sum(map(int, peaks)) / 1024


def _fetched(own: Audited, words: int) -> tuple[float, float]:
    """The reference's megabytes for one answer, and the auditor's peak MiB after it."""
    before, honest = own.server.bytes_sent, own.settled()["honest"]
    own.ask(words, _ANSWER)
    if own.settled()["honest"] != honest + 1:
        raise RuntimeError(f"The toy's answer was not judged honest: {own.settled()}")
    return (own.server.bytes_sent - before) / 1e6, _peak_mib(own)


def rows() -> Iterator[Row]:
    with _started(ToyReference()) as own:
        (_, short), (whole, long) = (_fetched(own, n) for n in (_LONG // 10, _LONG))
        yield Row(
            f"Memory for a prompt of {_LONG:,} tokens, with all its rows sent",
            f"{long / short:.2f} times that for {_LONG // 10:,} ({long:.0f} MiB)",
            "Flat: 1.2 times",
            long <= 1.2 * short,
        )
        one, all_ = (own.tokens_for(400, n=n) for n in (1, 16))
        yield Row(
            "`n` of 16 on one prompt",
            f"{all_ / one:.1f} times the budget of one choice ({all_:,} tokens)",
            "2 times",
            all_ <= 2 * one,
        )
    with _started(ToyReference(has_scale_out=True)) as own:
        part, _ = _fetched(own, _LONG)
        yield Row(
            "The reply for that prompt, from a server that can leave out its rows",
            f"{part / whole:.1%} of all rows ({part:.2f} of {whole:.0f} MB)",
            "The answer's rows and the prompt's ids: 2%",
            part <= 0.02 * whole,
        )
    with _started(ToyReference(), "timeout = 2") as own:
        one = own.tokens_for(5000)
        own.server.trouble = lambda tokens: "hang" if tokens > 5000 else None
        spent, skipped = own.tokens_for(5000), own.settled()["skipped"]
        yield Row(
            "An answer that the reference times out on",
            f"{spent / one:.1f} times the budget of one, then skipped: "
            + ", ".join(f"`{cause}`" for cause in skipped),
            "Bounded: 4 times, then skipped",
            spent <= 4 * one and skipped == {"reference_failed": 1},
        )
