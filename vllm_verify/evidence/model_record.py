# SPDX-License-Identifier: Apache-2.0
"""What a ledger knows of one of an executor's models."""

from pydantic import BaseModel

from vllm_verify.evidence.error_meter import ErrorMeter, Estimate
from vllm_verify.evidence.lines import draw_lines, in_words
from vllm_verify.result import DistanceReport, ErrorSource, Lines

# Logprobs can be forged with one prefill, so they only ever accuse.
CANNOT_BE_FAKED: tuple[ErrorSource, ...] = "promised", "seed", "greedy"


class ModelRecord(BaseModel):
    meters: dict[ErrorSource, ErrorMeter] = {}
    lines: Lines
    reference_nats: float | None = None
    granted_nats: float | None = None
    """As they were for the last answer."""
    sampler: str | None = None
    """The seeded draw that its answers last followed."""
    has_kept_to_seed: bool = False
    """Whether its seeded tokens have ever cleared it."""
    suspects: list[str] = []
    """Those of its last lineup."""
    weight: float = 0.0
    """Its recent tokens."""
    greedy_tokens: int = 0
    greedy_matches: int = 0
    checked_at: float = 0.0
    answers_without_gain: int = 0
    """In a row, that brought it no nearer to being cleared."""

    def add(
        self, report: DistanceReport, given_at: float, is_new: bool, vouches: bool
    ) -> None:
        fit = report.fit
        assert fit
        self.lines = fit.lines or draw_lines(report)
        self.reference_nats, before = fit.reference_nats, self.progress
        self.granted_nats = fit.granted_nats
        self.checked_at = max(self.checked_at, given_at)
        if fit.greedy_matches is not None:
            self.greedy_tokens += fit.tokens
            self.greedy_matches += fit.greedy_matches
        for source, found in fit.errors.items():
            meter = self.meters.setdefault(source, ErrorMeter())
            if is_new:
                meter.add(found, fit.tokens, given_at, vouches)
            else:
                meter.add_repeat(found)
        self.has_kept_to_seed |= self.clears("seed")
        has_gained = self.progress > before
        self.answers_without_gain = 0 if has_gained else self.answers_without_gain + 1

    def accuses(self, source: ErrorSource) -> bool:
        low = self.meters[source].low if source in self.meters else 0
        return round(low, 3) >= self.lines.suspect_above

    def clears(self, source: ErrorSource) -> bool:
        return source in self.meters and self.meters[source].high <= self.lines.ok_below

    @property
    def cleared_by(self) -> ErrorSource | None:
        return next(filter(self.clears, CANNOT_BE_FAKED), None)

    @property
    def accused_by(self) -> ErrorSource | None:
        sources = filter(self.accuses, self._believed)
        return max(sources, key=lambda source: self.meters[source].low, default=None)

    @property
    def progress(self) -> float:
        """From 0 to 1, at which it is cleared, and on to 2."""
        meters = (self.meters[s] for s in CANNOT_BE_FAKED if s in self.meters)
        return max((m.progress_below(self.lines.ok_below) for m in meters), default=0)

    @property
    def error(self) -> Estimate | None:
        """Forged logprobs cannot hide what the tokens show."""
        estimates = filter(None, (meter.estimate for meter in self._believed.values()))
        return max(estimates, key=lambda each: (each.low, -each.high), default=None)

    @property
    def error_in_words(self) -> str | None:
        return self.error and in_words(self.error.estimate, self.reference_nats)

    @property
    def match_rate(self) -> float | None:
        """Of its greedy tokens, the share that the reference would pick too."""
        tokens = self.greedy_tokens
        return round(self.greedy_matches / tokens, 3) if tokens else None

    @property
    def follows_seed(self) -> bool:
        meter = self._believed.get("seed")
        return "promised" in self.meters or bool(meter and meter.estimate)

    @property
    def _believed(self) -> dict[ErrorSource, ErrorMeter]:
        """Speculation follows a seed only in part, which looks like an error. Greedy
        tokens tell the two apart."""
        if self.clears("greedy") and not self.has_kept_to_seed:
            return {s: meter for s, meter in self.meters.items() if s != "seed"}
        return self.meters
