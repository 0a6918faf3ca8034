# SPDX-License-Identifier: Apache-2.0
"""Tries a new policy on answers that it was not fitted to: honest ones, and cheats."""

import math
import sys
import zlib
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from statistics import median_high
from typing import Any, NamedTuple

from vllm_verify.cli.calibrate.samples import ScoredAnswer, by_executor, first_choice
from vllm_verify.cli.exits import CommandError
from vllm_verify.cli.outcomes import map_ahead
from vllm_verify.cli.retrying import NoVerdict, Retrying
from vllm_verify.display.text import printable
from vllm_verify.evidence.betting import judge
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.evidence.pool import Pool, counted_report, pooled_evidence
from vllm_verify.policies.built_in import DEFAULT, widened
from vllm_verify.policies.policy import Policy
from vllm_verify.verdicts import Verdict
from vllm_verify.wire.document import decode_metered

# A ledger is started at this many of a cheat's answers, in turn.
_STARTS = 15
# With less evidence than this, its rate says nothing.
_LEAST_LOG10_TO_EXTRAPOLATE = 2
# What a ledger holds back from its first answer, for cheats that start later.
_LOG10_HELD_BACK = 1.3


class Tried(NamedTuple):
    sample: ScoredAnswer
    verdict: Verdict
    log10_evidence: float


@dataclass(frozen=True)
class Trial:
    policy: Policy
    client: Retrying | None
    concurrency: int

    def false_alarms(self, held_out: list[ScoredAnswer]) -> dict[str, Any]:
        tried = self._try_all(held_out)
        verdicts = Counter(each.verdict for each in tried)
        pool = Pool(self.policy.false_fraud_bound)
        pool.extend(each.log10_evidence for each in tried)
        return {
            "answers": len(tried),
            "untested": len(held_out) - len(tried),
            **{verdict: verdicts[verdict] for verdict in Verdict},
            "log10_evidence": pool.log10_evidence,
            "pool_is_fraud": pool.is_fraud,
            "false_alarms": [
                {
                    "file": sample.place.file,
                    "line": sample.place.line,
                    "executor": sample.executor.name,
                    "verdict": verdict,
                }
                for sample, verdict, _ in tried
                if verdict is not Verdict.HONEST
            ],
        }

    def catches(self, cheats: list[ScoredAnswer]) -> list[dict[str, Any]]:
        found = []
        for own in by_executor(cheats):
            tried = self._try_all(own)
            tokens, is_estimate = self._tokens_to_convict(tried)
            found.append(
                {
                    "executor": own[0].executor.name,
                    "answers": len(tried),
                    "tokens": sum(each.sample.tokens for each in tried),
                    "fraud": sum(each.verdict is Verdict.FRAUD for each in tried),
                    "log10_evidence": sum(each.log10_evidence for each in tried),
                    "tokens_to_convict": tokens,
                    "is_estimate": is_estimate,
                }
            )
        return sorted(found, key=lambda each: each["executor"])

    def _tokens_to_convict(self, tried: list[Tried]) -> tuple[int | None, bool]:
        """The median of several ledgers, or else an estimate from the mean rate."""
        if not tried:
            return None, False
        starts = {len(tried) * i // _STARTS for i in range(_STARTS)}
        tokens = median_high(
            self._until_convicted(tried[i:] + tried[:i]) for i in starts
        )
        if tokens < math.inf:
            return int(tokens), False
        evidence = sum(each.log10_evidence for each in tried)
        if evidence < _LEAST_LOG10_TO_EXTRAPOLATE:
            return None, False
        times = max((self._ledger().threshold + _LOG10_HELD_BACK) / evidence, 1)
        return math.ceil(times * sum(each.sample.tokens for each in tried)), True

    def _until_convicted(self, tried: list[Tried]) -> float:
        ledger, tokens = self._ledger(), 0
        for sample, _, log10_evidence in tried:
            ledger.add_evidence(log10_evidence)
            tokens += sample.tokens
            if ledger.evidence_convicts:
                return tokens
        return math.inf

    def _ledger(self) -> Ledger:
        return Ledger(false_fraud_bound=self.policy.false_fraud_bound)

    def _try_all(self, samples: list[ScoredAnswer]) -> list[Tried]:
        with closing(map_ahead(self._try, samples, self.concurrency)) as tried:
            return [each for each in tried if each]

    def _try(self, sample: ScoredAnswer) -> Tried | None:
        if sample.body is None or self.client is None:
            policy, bits = self.policy, sample.precision_bits
            if bits and not policy.allows_precision(bits, DEFAULT.precision_bits):
                policy = widened(policy)  # As a validator would.
            judgement = judge(sample.scores, policy)
            return Tried(sample, judgement.verdict, judgement.log10_evidence)
        body = decode_metered(zlib.decompress(sample.body))
        try:
            result = self.client.validate(body | {"policy": self.policy})
        except NoVerdict as error:
            problem = str(error)
        except CommandError as error:
            raise CommandError(f"No policy written. {error}") from None
        else:
            if report := counted_report(choice := first_choice(result)):
                return Tried(sample, report.verdict, pooled_evidence(report))
            problem = f"{choice.reason}: {choice.detail}"
        print(printable(f"Not tested: {sample.place}: {problem}"), file=sys.stderr)
        return None
