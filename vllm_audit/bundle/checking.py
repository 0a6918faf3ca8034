# SPDX-License-Identifier: Apache-2.0
"""Repeats the finding of a bundle, with no network."""

from vllm_audit.bundle.answer import BundledAnswer
from vllm_audit.bundle.archive import FORMAT, Archive, BadBundle, judge_version, reading
from vllm_audit.bundle.review import Review
from vllm_verify.policies.policy import Policy


def review_archive(
    archive: Archive, trusts_policies: bool, own_policy: Policy | None
) -> Review:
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
