# SPDX-License-Identifier: Apache-2.0
"""Judges a bundle's answers again, and says what follows and what that assumes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from vllm_audit.bundle.answer import Basis, BundledAnswer, Json, Repeated, is_proof
from vllm_audit.bundle.archive import FORMAT, Archive, BadBundle, judge_version, reading
from vllm_audit.bundle.pooling import OwnSum, StatedSum, highest
from vllm_audit.standing.provider import Standing
from vllm_audit.store.cases import log10_totals
from vllm_verify.display.text import counted
from vllm_verify.evidence.ledger import Ledger
from vllm_verify.policies.chosen import read_choice
from vllm_verify.policies.policy import Policy
from vllm_verify.policies.stated import describe, within_built_in
from vllm_verify.verdicts import Draw, Reason

_BOUND, THRESHOLD = Ledger().false_fraud_bound, Ledger().threshold
# Stage 1 has no tokenizer, so it cannot show the others.
_OF_STAGE_1 = Reason.REPLAY_MISMATCH, Reason.PARAMETER_MISMATCH, Reason.USAGE_MISMATCH
_BASES = {
    Basis.LISTS: "judged again in full, from the reference's recorded logprobs",
    Basis.SCORES: "judged again, from the validator's recorded score for each token",
    Basis.REPLAY: "shown again to contradict itself, by the fork's replay",
    Basis.STATED: "taken as the validator stated it",
}
_SAMPLER = "The provider promised to draw tokens as stock vLLM does from a seed (`{}`)."
_PIN = "The provider promised exactly the server and settings of a pinned profile."
_CONTROL = "Honest answers would not be nearer to the suspect {}."


@dataclass
class Row:
    number: int
    time: str
    request_ids: list[str]
    verdict: str
    reason: Reason | None
    detail: str | None
    digest: str | None
    basis: Basis
    difference: str | None
    is_proof: bool
    is_contract: bool

    @property
    def awaits_stage_1(self) -> bool:
        is_open = self.is_contract and self.basis is Basis.STATED
        return is_open and self.reason in _OF_STAGE_1


@dataclass
class Review:
    policies: dict[str, Json]
    """By the name of each one's file."""
    trusts_policies: bool = False
    own_policy: Policy | None = None
    """The reader's, in place of them all."""
    rows: list[Row] = field(default_factory=list)
    has_changed_policy: bool = False
    _own: OwnSum = field(default_factory=OwnSum.of_a_case)
    _own_peak: float = 0.0
    _stated: StatedSum = field(default_factory=StatedSum)
    _assumed: dict[str, None] = field(default_factory=dict)

    def repeat(self, answer: BundledAnswer) -> Repeated:
        names = {each["policy"] for each in answer.recordings or ()}
        is_contract = answer.record["draw"] == Draw.CONTRACT
        return answer.repeat({name: self._policy(name, is_contract) for name in names})

    def _policy(self, name: str, is_contract: bool) -> Policy | None:
        if is_contract and self.policies[name]["format"] == 1:  # Its bets are gone.
            return None
        stated = read_choice(self.policies[name])
        used = stated if self.trusts_policies else within_built_in(stated)
        said = describe(stated, self.trusts_policies)
        if self.own_policy:
            used, said = self.own_policy, describe(self.own_policy, True)
        self.has_changed_policy |= used != stated
        self._assumed[said] = None
        return used

    def add(self, answer: BundledAnswer, repeated: Repeated) -> None:
        if self.rows and answer.number <= self.rows[-1].number:
            raise BadBundle("The answers are out of order.")
        stated, record = answer.result, answer.record
        basis, fresh, difference = repeated
        if (entry := answer.entry) and not entry.is_left_out:
            self._require_bound(entry.before, entry.after)
            self._stated.add(entry, basis is not Basis.STATED)
        if basis is not Basis.STATED and not (entry and entry.is_left_out):
            self._own.add(answer, fresh)
            total = highest(log10_totals(self.standing.ledger))
            self._own_peak = max(self._own_peak, total)
        if sampler := record.get("sampler"):
            self._assumed[_SAMPLER.format(sampler)] = None
        if record.get("profile") or record["request"].get("profile"):
            self._assumed[_PIN] = None
        self.rows.append(
            Row(
                number=answer.number,
                time=str(record["time"]),
                request_ids=list(map(str, record["request_ids"])),
                verdict=stated.verdict,
                reason=stated.reason,
                detail=fresh.detail,
                digest=stated.digest,
                basis=basis,
                difference=difference,
                is_proof=is_proof(stated) and is_proof(fresh),
                is_contract=record["draw"] == Draw.CONTRACT,
            )
        )

    def _require_bound(self, *ledgers: Ledger) -> None:
        for bound in {ledger.false_fraud_bound for ledger in ledgers} - {_BOUND}:
            own = (
                f"Its bound is 1 in {1 / bound:,.0f}, and not the built-in 1 in "
                f"{1 / _BOUND:,.0f}, which no option changes."
            )
            raise BadBundle(" ".join([own, *self._assumed]))

    @property
    def standing(self) -> Standing:
        """By today's judge, from the answers that were repeated."""
        return self._own.standing

    @property
    def log10_repeated(self) -> float:
        return min(self._own_peak, self._stated.log10_peak)

    @property
    def proofs(self) -> list[Row]:
        return [row for row in self.rows if row.is_proof]

    @property
    def differing(self) -> list[Row]:
        return [row for row in self.rows if row.difference]

    def repeats(self, state: str) -> bool:
        """Whether that is a finding against the provider, and follows again."""
        if state == "fraud":
            is_proved = any(row.basis is not Basis.STATED for row in self.proofs)
            return is_proved or self.log10_repeated >= THRESHOLD - 1e-9
        is_found = self.standing.state in ("suspect", "fraud")
        return state == "suspect" and is_found and not self.differing

    def assumptions(self) -> Iterator[str]:
        """All that is the sender's word, beside the answers and the numbers."""
        yield from self._assumed
        yield f"Fraud takes the built-in odds of {1 / _BOUND:,.0f} to 1."
        ledger = self.standing.ledger
        for nats in sorted({own.lines.suspect_above for own in ledger.models.values()}):
            yield f"An error above {nats:.2f} nats in the logits is suspect."
        if ledger.resembles:
            yield _CONTROL.format(ledger.resembles)
        span = self.rows[-1].number - self.rows[0].number + 1
        fair = "The answers are a fair sample of the provider's."
        if missing := span - len(self.rows):
            fair += f" Of the {span:,} that were checked from the first to the last, "
            fair += f"{missing:,} are not here."
        yield fair

    def what_is_repeated(self) -> list[str]:
        counts = Counter(row.basis for row in self.rows)
        return [
            f"{counted(counts[basis], 'answer')}: {how}."
            for basis, how in _BASES.items()
            if counts[basis]
        ]

    def why_not(self, state: str) -> list[str]:
        """Where this review falls short of a finding."""
        if state not in ("fraud", "suspect") or self.repeats(state):
            return []
        found = []
        stated = [row for row in self.rows if row.basis is Basis.STATED]
        if any(row.awaits_stage_1 for row in stated):
            found.append(
                "To replay a contradiction needs the fork, though no model. Run this "
                "check where the fork is installed."
            )
        if any(r.is_proof and r.is_contract and not r.awaits_stage_1 for r in stated):
            found.append(
                "To show a wrong text or ending needs the tokenizer. Check with "
                "--url and a server of the fork."
            )
        if any(not (row.is_proof and row.is_contract) for row in stated):
            found.append(
                "Some verdicts have no numbers that this version can use, as when an "
                "older validator gave them. Check with --reference or --url."
            )
        is_short = not stated or not self._stated.ledger.evidence_convicts
        if is_short and not (self.proofs or self.differing):
            found.append(
                "The answers that are here do not add up to it. The others may be no "
                "longer kept, or not have fitted in the bundle."
            )
        return found


def review_archive(
    archive: Archive, trusts_policies: bool, own_policy: Policy | None
) -> Review:
    """Repeats the finding of a bundle, with no network."""
    case = archive.manifest
    review = Review(archive.read_policies(), trusts_policies, own_policy)
    cause = "The bundle was edited or damaged."
    if case.format > FORMAT:
        cause = "It is of a newer vllm-audit. Upgrade, or check it with --reference."
    for line, lines in enumerate(archive.lines(), 1):
        try:
            with reading():
                answer = BundledAnswer.of_lines(lines)
                if answer.record["executor"] != case.provider:
                    raise BadBundle("It is of another provider.")
                review.add(answer, repeated := review.repeat(answer))
            is_same = case.judge == judge_version() and not review.has_changed_policy
            if repeated.difference and is_same:
                raise BadBundle(repeated.difference)
        except BadBundle as error:
            raise BadBundle(f"Answer {line}: {error} {cause}") from None
    return review
