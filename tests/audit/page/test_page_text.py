# SPDX-License-Identifier: Apache-2.0
"""What others wrote stays text, all the way from a real gateway."""

import json
from urllib.parse import quote

from tests.audit.asking import FRAUD, post
from tests.support.auditor import eventually
from tests.support.browser import follow

NAME = "<img src=x onerror=alert(1)>\"'&#%2F?{{7*7}}" + "W" * 20
PROMPT = (
    "</div><script>alert(1)</script>\u202e\x00\ud800" + "w" * 300 + "e" + "\u0301" * 80
)


def test_hostile_text_stays_text_wide_and_narrow(watch, stand_in, tmp_path, page, look):
    (tmp_path / "a.toml").write_text(
        f'[providers.{json.dumps(NAME)}]\nurl = "{stand_in.url}/v1"'
    )
    auditor = watch("--config", "a.toml", "--provider", f"idle={stand_in.url}/v1")
    stand_in.verdict = {"findings": [{"kind": "billing", "size": 1, "detail": ""}]}
    for _ in range(5):
        post(auditor)
    auditor.checked("acme", 5)
    for count, evidence in enumerate((-1, 2, 1, 3, 8), 1):
        detail = {"detail": "`<b>bold</b>` <i>"}
        stand_in.verdict = {"evidence": evidence} | (
            FRAUD | detail if evidence > 6 else {}
        )
        post(auditor, PROMPT, quote(NAME), model=NAME + "\x00")
        auditor.checked(NAME, count)
    eventually(lambda: auditor.get("/answers?q=alert(1)").text.count("/answers/") == 5)

    def read(name):
        text = look(name)
        page.evaluate("refresh()")  # It parses the page for itself.
        assert not page.locator("main script, img, i, code b").count()
        return text

    page.goto(auditor.url)
    text = read("hostile-providers")
    assert f"{NAME} is cheating." in text and text.index(NAME) < text.index("acme")
    assert "did not run the model" in text and "Nothing has been checked" in text
    for provider in auditor.get("/api/providers").json()["providers"]:
        if provider["state"] != "ok":
            assert provider["next_step"].replace("`", "") in text
    assert "billed" in text and stand_in.url in text

    follow(page.locator(".who a").first)
    assert page.locator("h1 bdi").inner_text() == NAME and NAME in read(None)
    follow(page.locator(".models a"))
    assert page.locator(".answers li").count() == 5
    page.get_by_label("Words or an id").fill('"><SCRIPT>x')
    page.keyboard.press("Enter")
    page.wait_for_url("**/answers?q=*")
    assert "No answer matches" in read(None)
    page.go_back()
    assert NAME in read(None)
    follow(page.locator(".answers a").first)
    text = read("hostile-answer")
    assert "<script>alert(1)</script>\\u202e\\x00" in text and "<b>bold</b>" in text
    shade = "token => getComputedStyle(token).backgroundColor"
    tokens = page.locator(".scores span")
    assert tokens.nth(0).evaluate(shade) != tokens.nth(2).evaluate(shade)
    with page.expect_download() as download:
        page.get_by_role("link", name="download").click()
    assert json.loads(download.value.path().read_text())["executor"] == NAME
