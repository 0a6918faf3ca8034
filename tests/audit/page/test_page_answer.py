# SPDX-License-Identifier: Apache-2.0
"""The page of one answer."""

import copy

import requests
from playwright.sync_api import expect

from tests.support import messages
from tests.support.answers import artifact_of, ask, swap_token, tokens_of
from tests.support.browser import follow
from tests.support.ledgers import SWAPPED, UNDECIDED, scored
from vllm_audit.config.settings import Config
from vllm_audit.store.retention import Retention
from vllm_audit.web.wording import REASONS
from vllm_verify.verdicts import Reason

PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk"
    "YPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)


def test_every_reason_has_plain_words():
    assert set(REASONS) == set(Reason)


def test_real_mismatches_show_expected_against_got(tiny_server, site, page, look):
    request = ask(temperature=0.9, top_k=20, n=2, model=tiny_server.model)
    honest = tiny_server.chat(request)
    text = honest["choices"][1]["message"]["content"]

    def shown(edit, name=None):
        response = copy.deepcopy(honest)
        edit(response["choices"][1], response["usage"])
        result = tiny_server.validate(request, response, per_position=True)
        answer_id = site.add("acme", result, request=request, response=response)
        page.goto(f"{site.url}/answers/{answer_id}")
        assert '"artifact"' not in look(name)
        return page.locator(".comparison dd").all_text_contents()

    def swap(choice, _):
        swap_token(choice["artifact"]["positions"][4])
        swapped.append(tokens_of({"choices": [choice]})[4])

    swapped, drawn = [], tokens_of({"choices": honest["choices"][1:]})[4]
    assert shown(swap) == [str(drawn), str(*swapped)]
    assert "Token number 5" in page.inner_text(".comparison")
    assert page.inner_text(".choices [aria-current]") == "Choice 1 fraud"
    follow(page.get_by_role("link", name="Choice 0"))
    assert page.inner_text("h1") == "Nothing is wrong with it."

    def reword(choice, _):
        choice["message"]["content"] = text[:9] + "\u2026 Buy now."

    assert shown(reword, "answer-text") == [text, text[:9] + "\u2026 Buy now."]
    assert "Buy" in "".join(page.locator(".got mark").all_text_contents())
    assert shown(lambda _, usage: usage.update(completion_tokens=30)) == ["24", "30"]
    total = honest["usage"]["total_tokens"]
    assert shown(lambda _, usage: usage.update(total_tokens=99)) == [str(total), "99"]
    assert shown(lambda choice, _: choice.update(finish_reason="stop"))[1] == "stop"
    narrowed = lambda c, _: artifact_of({"choices": [c]})["sampling"].update(top_k=19)  # noqa: E731
    assert shown(narrowed) == ["20", "19"]


def test_a_conversation_with_tools_and_images(site, page, look, stand_in):
    far = f"{stand_in.url}/hook"
    images = [
        {"type": "image", "source": source}
        for source in (
            {"type": "url", "url": far},
            {"type": "base64", "media_type": "image/png", "data": PIXEL.split(",")[1]},
            {"type": "base64", "media_type": "image/svg+xml", "data": "PHN2Zy8+"},
        )
    ]
    request = copy.deepcopy(messages.REQUEST)
    request["messages"][-1]["content"] += images
    response = messages.as_stream(messages.events_of(messages.ANSWER))
    answer_id = site.add("acme", SWAPPED, request=request, response=response)
    page.goto(f"{site.url}/answers/{answer_id}")
    text = look("answer-conversation")
    assert text.index("did not write this") < text.index("Is it wet")
    said = (
        *(
            "1 tool offered: weather",
            "Be brief.",
            "Is it wet in Tromsø?",
            "Look it up.",
        ),
        *(
            "Calls the tool weather",
            "Tool weather Its result for",
            "Rain",
            "And in Oslo?",
            far,
        ),
        *("The answer", "Once more.", "One moment.", '{"city": "Ås"}', "msg_1"),
    )
    places = [text.index(words) for words in said]
    assert places == sorted(places) and '"type"' not in text
    image = page.locator("img")
    assert (image.get_attribute("src"), image.evaluate("i => i.naturalWidth")) == (
        PIXEL,
        1,
    )
    assert not page.locator(f'[href^="{stand_in.url}"]').count()


def test_requests_and_answers_of_any_shape_get_a_page(site):
    odd = None, 7, "text", [None, 3], {"a": []}, [{"type": ["x"], "text": 1}], [[{}]]
    for value in odd:
        names = "role", "content", "tool_calls", "tool_call_id", "reasoning"
        turns = [dict.fromkeys(names, value), {"content": [{"image_url": value}]}]
        tools = [{"function": value}, value]
        choice = dict.fromkeys(("message", "index", "artifact", "finish_reason"), value)
        for request, response, detail in (
            (
                {"messages": turns, "tools": tools},
                {"choices": [choice]},
                "The artifact's `seed` is not",
            ),
            (
                {"input": value or "", "model": value},
                value or "{",
                "`usage.total_tokens` is not the sum",
            ),
            (
                {"prompt": value or ""},
                {"id": value, "usage": value},
                "The finish reason does not follow",
            ),
        ):
            result = UNDECIDED | {"detail": detail}
            answer_id = site.add("acme", result, request=request, response=response)
            assert requests.get(f"{site.url}/answers/{answer_id}").ok, (
                request,
                response,
            )
    assert requests.get(f"{site.url}/answers?provider=acme").text.count("<li ") == 21


def test_a_weak_honest_says_what_it_did_not_check(site, page, look):
    unchecked = ["id", "request.seed", "request.top_k", "usage", "choices.token_ids"]
    weak = scored(-0.2, draw="any", unchecked=unchecked, text_checked=False)
    page.goto(f"{site.url}/answers/{site.add('acme', weak)}")
    look("answer-weak")
    assert page.inner_text("h1") == "Nothing is wrong in what could be checked."
    gaps = page.inner_text("#unchecked")
    for words in "the seed", "top_k", "The bill", "rebuilt", "text which you got":
        assert words in gaps
    page.goto(f"{site.url}/answers/{site.add('acme', scored(unchecked=['id']))}")
    assert "What was not checked" not in look()


def test_waiting_expired_and_missing_answers(site, page, look):
    url = f"{site.url}/answers/"
    page.goto(url + site.add("acme", None))
    assert "It is waiting to be checked." in look("answer-waiting")
    expect(page.get_by_label("Live")).to_be_visible()

    expired = site.add("acme", scored(), "A secret")
    Retention(Config(keep_honest_hours=0), site.db).apply()
    assert page.goto(url + expired).ok
    text = look("answer-expired")
    assert "Its text has expired" in text and "secret" not in text
    for path in f"{expired}.json", "0" * 32, "not%00an-id":
        reply = page.goto(url + path)
        assert reply.status == 404 and "Search the answers" in look()
        assert "error" in requests.get(url + path).json()
    look("answer-missing")
