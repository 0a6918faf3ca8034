# SPDX-License-Identifier: Apache-2.0
"""Repeats the finding of a bundle, with no network."""

from vllm_audit.bundle.answer import BundledAnswer, reading
from vllm_audit.bundle.archive import Archive, BadBundle
from vllm_audit.bundle.review import Review
from vllm_verify.wire.document import decode_document


def review_archive(archive: Archive) -> Review:
    review, seen = Review(), set[str]()
    with reading():
        policies = {n: decode_document(archive.read_small(n)) for n in archive.policies}
    for line, lines in enumerate(archive.lines(), 1):
        try:
            with reading():
                answer = BundledAnswer.of_lines(lines)
                if answer.record["executor"] != archive.manifest.provider:
                    raise BadBundle("It is of another provider.")
                is_older = archive.manifest.format == 1
                review.add(answer, answer.repeat(policies, seen, is_older))
        except BadBundle as error:
            raise BadBundle(
                f"Answer {line}: {error} The bundle was edited, or was made by a "
                "version of vllm-audit that judges otherwise."
            ) from None
    return review
