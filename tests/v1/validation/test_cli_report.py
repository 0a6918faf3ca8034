# SPDX-License-Identifier: Apache-2.0
"""The HTML report shades the right tokens, and others' text stays text."""

from html.parser import HTMLParser

import pytest

from tests.support.answers import artifact_of, message_of
from tests.support.saved_answers import (
    Reply,
    made_up_record,
    made_up_result,
    stand_in_server,
)
from tests.v1.validation.cli_runner import check, save, tampered

MARKUP = "\"'></style></span><script src=x>{{ 7 * 7 }}<img onerror=x>\x1b\u202e\ud800"
SHOWN = MARKUP[:-3] + r"\x1b\u202e\ud800"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]

    @property
    def token_classes(self):
        return [span["class"] for span in self.all("span") if "title" in span]


def report(tmp_path, records, *options):
    path = tmp_path / "report.html"
    run = check(save(tmp_path, *records), "--report", path, *options)
    assert run.status in (0, 1, 2, 3), run.err
    return Page(path)


def test_offline_marks_the_mismatch_and_what_follows(tmp_path):
    page = report(tmp_path, [tampered(position=3)])
    assert page.token_classes[3:] == ["mismatch"] + ["unreplayed"] * 4
    assert set(page.token_classes[:3]) <= {"", "r1", "r2", "r3", "r4"}
    assert "word word word" in page.text
    assert page.text.index("The model was not checked") < page.text.index("0 honest")


def test_scores_shade_their_tokens_and_fill_the_histograms(tmp_path):
    def answer(body, request):
        result = made_up_result(body, log10_evidence=8, score=0.003)
        result["distance"]["positions"]["draw_gap"][1] = 0.5
        result["distance"]["positions"]["total_variation"][2] = 0.02
        return Reply(result)

    with stand_in_server(answer) as url:
        page = report(tmp_path, [made_up_record("a", length=4)], "--url", url)
    assert page.token_classes == ["", "g4 h4", "v1 h1", ""]
    assert page.text.count("0.002 to 0.005: 1 honest") == 4
    assert "6 to 10: 1 honest" in page.text
    assert "added up over its answers, proves fraud" in page.text


@pytest.mark.parametrize("online", [False, True])
def test_untrusted_text_is_escaped_and_nothing_is_loaded(tmp_path, online):
    record = {**made_up_record("<script>"), "executor": MARKUP}
    call = {"function": {"name": MARKUP, "arguments": MARKUP}}
    message_of(record["response"]).update(
        content=MARKUP, reasoning=MARKUP, tool_calls=[call]
    )
    artifact_of(record["response"])["positions"][0]["token"] = MARKUP

    def answer(body, request):
        result, text = made_up_result(body), MARKUP[:-1]
        result["distance"]["policy"] = result["distance"]["positions"]["text"][0] = text
        return Reply(result | {"detail": f"`{text}` {text}", "digest": text})

    with stand_in_server(answer) as url:
        page = report(tmp_path, [record, "<img src=x>"], *["--url", url] * online)
    assert page.text.count(SHOWN) >= 5
    assert page.source.replace("\n", "").isprintable()
    for tag, attributes in page.elements:
        assert tag not in ("script", "img", "link")
        assert not attributes.keys() & {"src", "onerror"}
        assert attributes.get("href", "#").startswith("#")
    assert "default-src 'none'" in page.all("meta")[1]["content"]


def test_unverifiable_executor_is_shown_with_its_reasons(tmp_path):
    records = [{**made_up_record(f"id-{n}"), "response": {}} for n in range(8)]
    page = report(tmp_path, records)
    assert "are unverifiable. That does not prove fraud." in page.text
    assert "8 of 8 answers unverifiable (8 malformed_response)" in page.text


def test_limit_cuts_the_lists_but_not_the_counts(tmp_path):
    records = [*(made_up_record(f"id-{n}") for n in range(5)), tampered()]
    page = report(tmp_path, records, "--report-limit", 2)
    assert len(page.all("details")) == 3
    assert "5 honest" in page.text
    assert "the first 2 of 5" in page.text
    assert page.text.index("At position 3") < page.text.index("id-0")
