# SPDX-License-Identifier: Apache-2.0
"""The page in Chromium. Screenshots go to build/screenshots."""

import json
from urllib.parse import quote

from tests.audit.asking import FRAUD, post
from tests.support.browser import chromium
from tools.fork.project import BUILD

NAME = "<img src=x onerror=alert(1)>\"'&#{{7*7}}" + "W" * 20
PROMPT = (
    "</div><script>alert(1)</script>\u202e\x00\ud800" + "w" * 300 + "e" + "\u0301" * 80
)


def test_hostile_text_stays_text_wide_and_narrow(watch, stand_in, tmp_path):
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
        post(
            auditor,
            PROMPT,
            quote(NAME),
            model=NAME,
        )
        auditor.checked(NAME, count)

    with chromium() as browser:
        for width in 1100, 360:
            page = browser.new_page(viewport={"width": width, "height": 800})
            requests, troubles = [], []
            page.on("request", requests.append)
            for event in "dialog", "pageerror", "console":
                page.on(event, troubles.append)

            def look(name, page=page, width=width):
                page.screenshot(
                    path=BUILD / f"screenshots/{name}-{width}.png", full_page=True
                )
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                assert not page.locator("script, img, i, code b").count()
                return page.inner_text("body")

            page.goto(auditor.url)
            text = look("providers")
            assert text.index(NAME) < text.index("acme")
            assert (
                "did not run the model" in text and "Nothing has been checked" in text
            )
            for provider in auditor.get("/api/providers").json()["providers"]:
                assert provider["next_step"].replace("`", "") in text.replace("`", "")
            assert "billed" in text and stand_in.url in text
            page.locator(".counts a.fraud").click()
            assert NAME in look("answers")
            page.get_by_text("Answer 5").click()
            text = look("answer")
            assert (
                "<script>alert(1)</script>\\u202e\\x00" in text
                and "<b>bold</b>" in text
            )
            shade = "token => getComputedStyle(token).backgroundColor"
            tokens = page.locator(".scores span")
            assert tokens.nth(0).evaluate(shade) != tokens.nth(2).evaluate(shade)
            with page.expect_download() as download:
                page.get_by_text("Download").click()
            assert json.loads(download.value.path().read_text())["executor"] == NAME
            assert not troubles
            assert all(request.url.startswith(auditor.url) for request in requests)
