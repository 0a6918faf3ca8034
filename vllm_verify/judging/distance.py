# SPDX-License-Identifier: Apache-2.0
"""Stage 2 for a bare answer: from its hypotheses to a report and a verdict."""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vllm_verify.evidence import error_sizes, logprobs
from vllm_verify.evidence.bare import BareScores, logprob_scores, report_bare
from vllm_verify.evidence.pool import fraud_threshold
from vllm_verify.judging import fit
from vllm_verify.judging.hypotheses import Hypotheses, Seeded
from vllm_verify.judging.trial import Trial
from vllm_verify.result import DistanceReport, ErrorSource, Fit, Likelihoods
from vllm_verify.samplers import SAMPLERS, V1_CUDA, V2
from vllm_verify.scores.arrays import ScoreArrays, uncertainty
from vllm_verify.scores.temperatures import among_all
from vllm_verify.verdicts import BadRequest, CheckFailed, Draw, Reason, Verdict
from vllm_verify.wire.canonical import hash_value
from vllm_verify.wire.logprobs import LOGPROB_FLOOR
from vllm_verify.wire.request import PROMPT_FIELDS, SAMPLING_FIELDS

# A swapped model that is drawn greedily looks like the real one at this temperature.
_SWAP_TEMPERATURE = 0.68
_BENEFIT_OF_DOUBT_NATS = 1.5
_OPENING_TOKENS = 24

_DRAW_DIFFERS = (
    "Stock vLLM draws other tokens from this seed. The executor has another engine, "
    "speculation or other defaults, or cheats."
)
_DEFAULTS_DIFFER = (
    "These tokens are unlikely under this server's defaults and filters. The executor "
    "has others, or cheats."
)
_SETTING_IGNORED = (
    "These tokens are not drawn at the request's `temperature`. The executor ignores "
    "it and samples at about 1, or cheats."
)


@dataclass
class BareDistance:
    hypotheses: Hypotheses
    is_promised: bool
    """By a pin or a named sampler. Then the draw as asked convicts."""
    has_ended: bool
    """Whether an end token may have followed the last token."""

    @np.errstate(all="ignore")
    def trial(self, counts: bool, texts: list[str] | None) -> Trial:
        hypotheses, job = self.hypotheses, self.hypotheses.job
        draw, sampler, best = job.draw, None, self.seeded
        if hypotheses.asked.is_exempt.all():
            causes = "`, `".join(hypotheses.exemptions.causes or ["repetition_penalty"])
            why = f"`{causes}` could have changed every token, so none can be judged."
            return Trial(hypotheses, None, CheckFailed(Reason.SETUP_DIFFERS, why), draw)
        errors = self._errors()
        report, failure = self._report(best, counts, texts)
        if best and best.scores.judge().verdict is Verdict.HONEST:
            is_shown = "seed" not in errors or errors["seed"].is_followed
            sampler = best.sampler if is_shown else None
        elif best and job.falls_back and not self.is_promised:
            seeded = report.log10_evidence_as_asked
            report, failure = self._report(None, counts, texts)
            report.log10_evidence_as_asked, draw, best = seeded, Draw.ANY, None
        if not self.is_promised:
            failure = self._add_logprobs(report) or failure
            prompt = hypotheses.rendering.prompt or []
            start = np.array([*prompt, *hypotheses.tokens[:_OPENING_TOKENS]], ">i8")
            report.opening = hashlib.sha256(start.tobytes()).hexdigest()[:32]
        report.fit = self._fit(errors)
        return Trial(hypotheses, report, failure, draw, sampler, best)

    @cached_property
    def seeded(self) -> Seeded | None:
        job = self.hypotheses.job
        if job.draw is not Draw.VLLM or not self.hypotheses.temperature:
            return None
        # Replays are Gonka's, whose nodes have the older runner.
        usual = V2 if job.reference is None else V1_CUDA
        if (best := self.hypotheses.seeded(job.sampler, usual)) is None:
            raise BadRequest(f"The sampler `{job.sampler}` needs the prompt's length.")
        return best

    def _report(
        self, seeded: Seeded | None, counts: bool, texts: list[str] | None
    ) -> tuple[DistanceReport, CheckFailed | None]:
        hypotheses = self.hypotheses
        if seeded:
            asked = seeded.scores
            unexplained = CheckFailed(Reason.DRAW_DIFFERS, _DRAW_DIFFERS)
        else:
            asked = hypotheses.unseeded(hypotheses.asked, hypotheses.temperature)
            unexplained = CheckFailed(Reason.DEFAULTS_DIFFER, _DEFAULTS_DIFFER)
        columns = asked.columns._replace(
            mae=self._logprobs.mae,
            logprob_error=self._logprobs.logprob_error,
            uncertainty=uncertainty(
                hypotheses.lists.logprobs[:, :4].clip(min=LOGPROB_FLOOR),
                hypotheses.temperature,
            ),
        )
        scores = [replace(asked, columns=columns)]
        if not self.is_promised:
            scores.append(self._as_drawn if self._seems_ignored else self._as_stated)
            is_cold = self._seems_ignored and self._as_stated.log10_evidence > 1
            if is_cold and not seeded:
                unexplained = CheckFailed(Reason.SETTING_IGNORED, _SETTING_IGNORED)
        return report_bare(scores, counts, texts, unexplained)

    @cached_property
    def _stated_temperature(self) -> float:
        """Where the request states none, an engine's default may be any."""
        _, _, hottest = SAMPLING_FIELDS["temperature"]
        return float(self.hypotheses.job.request.sampling.get("temperature", hottest))

    @cached_property
    def _as_stated(self) -> BareScores:
        return self.hypotheses.unseeded(
            self.hypotheses.lenient, self._stated_temperature
        )

    @cached_property
    def _as_drawn(self) -> BareScores:
        """Some providers ignore `temperature`, and say so."""
        if self._stated_temperature >= 1:
            return self._as_stated
        return self.hypotheses.unseeded(self.hypotheses.lenient, 1)

    @cached_property
    def _seems_ignored(self) -> bool:
        """Whether it is nearer a draw at 1 than a swapped model's as stated."""
        if (stated := self._stated_temperature) >= 1:
            return False
        if self._evidence_of_logprobs is not None:
            return self._evidence_of_logprobs < 0
        lists, is_exempt, _ = self.hypotheses.asked
        swapped, ignored = (
            among_all(lists, self.hypotheses.tokens, temperature)[~is_exempt].sum()
            for temperature in (min(math.hypot(stated, _SWAP_TEMPERATURE), 1), 1)
        )
        return ignored + _BENEFIT_OF_DOUBT_NATS >= swapped

    @cached_property
    def _logprobs(self) -> ScoreArrays:
        hypotheses, lists = self.hypotheses, self.hypotheses.lists
        ids, shaped = hypotheses.reported_ids, hypotheses.asked.lists
        raw = lists.look_up(ids) if lists.listed_raw is None else lists.listed_raw
        own = shaped.look_up(ids) if lists.listed is None else lists.listed
        readings: list[tuple[np.ndarray, float | None]] = [(raw, 1.0)]
        readings.append((own, hypotheses.temperature or 1.0))
        if not self.is_promised:
            unseen = np.where(hypotheses.history.has_seen(ids), -np.inf, own)
            readings.append((unseen, None))
        return logprob_scores(hypotheses.reported, readings)

    @cached_property
    def _evidence_of_logprobs(self) -> float | None:
        if np.isnan(errors := self._logprobs.logprob_error).all():
            return None
        return logprobs.log10_evidence_of(errors, self.hypotheses.policy.noise)

    def _add_logprobs(self, report: DistanceReport) -> CheckFailed | None:
        """A provider may report rubbish in good faith, but does not draw from it."""
        policy = self.hypotheses.policy
        report.log10_evidence_as_drawn = self._as_drawn.log10_evidence
        if self._evidence_of_logprobs is None:
            return None
        own = -math.inf
        if self._is_drawn_from_logprobs():
            noise = logprobs.allowing_for_fp8(policy.noise)
            own = logprobs.log10_evidence_of(self._logprobs.logprob_error, noise)
            report.log10_evidence_of_logprobs = own + math.log10(logprobs.STAKE)
        report.log10_evidence_as_drawn = _staked(report.log10_evidence_as_drawn, own)
        if report.verdict is Verdict.FRAUD:
            return None
        report.log10_evidence = _staked(report.log10_evidence, own)
        if report.log10_evidence < fraud_threshold(policy.false_fraud_bound):
            return None
        report.verdict = Verdict.FRAUD
        return CheckFailed(
            Reason.DISTANCE_EXCEEDED,
            "The tokens were drawn from the reported logprobs, and the evidence that "
            f"those are not the model's is 10^{report.log10_evidence:.1f}.",
        )

    def _is_drawn_from_logprobs(self) -> bool:
        hypotheses, tokens = self.hypotheses, self.hypotheses.tokens
        ids, reported = hypotheses.reported_ids, hypotheses.reported
        if not hypotheses.temperature:
            is_ours = self._as_stated.log10_evidence <= 0
            return not is_ours and logprobs.are_drawn_from(ids, reported, tokens, None)
        if not self.seeded or self.seeded.scores.log10_evidence <= 0:
            return False
        return any(
            logprobs.are_drawn_from(ids, reported / scale, tokens, noise)
            for sampler in SAMPLERS
            for noise in hypotheses.noises(sampler, ids)
            for scale in {hypotheses.temperature, 1}
        )

    def _errors(self) -> dict[ErrorSource, Likelihoods]:
        hypotheses, is_promised = self.hypotheses, self.is_promised
        found: dict[ErrorSource, Likelihoods] = {}
        if not np.isnan(reported := self._logprobs.logprob_error).all():
            found["logprobs"] = error_sizes.packed(error_sizes.of_reported(reported))
        if not hypotheses.temperature:
            candidates = hypotheses.asked if is_promised else hypotheses.lenient
            found["greedy"] = fit.of_greedy(candidates, hypotheses.tokens)
        elif self.seeded:
            job, lists = hypotheses.job, hypotheses.lists
            is_fixed = "temperature" in job.request.sampling or lists.is_filtered
            is_replayed = job.reference is not None and is_fixed
            measure = fit.of_replayed if is_replayed else fit.of_seeded
            seeded = measure(hypotheses, self.seeded, is_promised)
            # In text, one token more or less moves the seed's noise for all the rest.
            seeded.accuses = not hypotheses.num_doubtful
            found["promised" if is_promised else "seed"] = seeded
        return found

    def _fit(self, errors: dict[ErrorSource, Likelihoods]) -> Fit:
        job, hypotheses = self.hypotheses.job, self.hypotheses
        prompt = [hypotheses.rendering.prompt, *map(job.sent.get, PROMPT_FIELDS)]
        seed = str(job.request.seed) if self.seeded else None
        padding = None
        if hypotheses.rendering.end_ids:
            padding = fit.log10_evidence_of_padding(hypotheses, self.has_ended)
        lists, is_exempt, _ = hypotheses.asked
        matches = np.count_nonzero((lists.ids[:, 0] == hypotheses.tokens) & ~is_exempt)
        return Fit(
            tokens=int(np.count_nonzero(~is_exempt)),
            greedy_matches=None if hypotheses.temperature else int(matches),
            doubtful_tokens=int(np.count_nonzero(hypotheses.exemptions.is_doubtful)),
            errors=errors,
            key=hash_value([job.request.model, prompt, seed])[:32],
            granted_nats=hypotheses.policy.noise.rms,
            temperature=hypotheses.temperature,
            log_likelihoods=fit.log_likelihoods_of_temperatures(hypotheses),
            log10_evidence_of_padding=padding,
        )


def _staked(of_tokens: float, of_logprobs: float) -> float:
    """Two bets that share one stake are one e-value, whichever is placed."""
    stakes = np.log([1 - logprobs.STAKE, logprobs.STAKE])
    both = np.array([of_tokens, of_logprobs]) * math.log(10) + stakes
    return float(np.logaddexp(*both) / math.log(10))
