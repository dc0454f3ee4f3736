"""The page at /ui in headless Chromium, against a real server."""

import re
import shutil

import pytest

from tests.server.process import CHAT, ask, serving, wait_until
from tests.server.talker import THOUGHT

pytestmark = pytest.mark.slow  # Chromium takes seconds to start.
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=20_000)  # ms


def serving_talker(*options):
    return serving("talker", *options, module="tests.server.talker")


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def server():
    with serving_talker() as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens the page, which must then throw nothing, keep its policy and ask no other origin."""
    page, faults = browser.new_page(), []

    def open_page(server):
        page.on("request", lambda it: it.url.startswith(f"{server.url}/") or faults.append(it.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda it: "Security Policy" in it.text and faults.append(it.text))
        page.goto(f"{server.url}/ui")
        return page

    yield open_page
    page.close()
    assert not faults


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def reply_to(page, text):
    turns = page.locator("article").count()
    say(page, text)
    expect(page.locator("article[aria-busy=false]")).to_have_count(turns + 1)
    return page.locator(".answer").last.text_content()


def figure(page, name):
    return page.locator(f"#{name} dd").first


def test_a_chat_has_turns_folded_reasoning_and_no_markup(visit, server):
    page = visit(server)
    markup = '<img src="x" onerror="document.title=1"><script>document.title=1</script>\n  &amp;'
    assert reply_to(page, markup) == page.locator(".question").text_content() == markup
    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    assert page.locator(".reasoning").inner_text() == THOUGHT
    assert page.locator("article p *").count() == 0 and page.title() == "colibri"
    assert reply_to(page, "Two") == f"{markup}|{markup}|Two"

    page.get_by_text("New chat").click()
    page.get_by_text("Chat settings").click()
    page.get_by_label("Thinking").select_option("Low")
    page.get_by_label("System prompt").fill("Be brief")
    assert reply_to(page, "Three") == "think low|Be brief|Three"
    assert page.locator("article").count() == 1


def test_text_and_figures_move_until_the_reply_is_stopped(visit, server):
    page = visit(server)
    say(page, "go on")
    expect(page.locator(".answer")).to_contain_text("and on and on")
    expect(figure(page, "speed")).to_have_text(re.compile(r"^[1-9][\d.]* tok/s"))
    expect(figure(page, "reads")).to_have_text(re.compile(r"^[1-9][\d.]* kB/s"))
    expect(figure(page, "hits")).to_have_text(re.compile(r"^[789]\d\.\d%"))  # 3 or more to 1
    expect(figure(page, "memory")).to_have_text(re.compile(r"^[\d.]+ [MG]B"))
    expect(page.locator("#queue")).to_contain_text("1 running")
    expect(page.locator("#drafts")).to_contain_text("0 of 0 tokens")

    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: server.metric("generations_total", outcome="cancelled") == 1)
    expect(page.locator(".remark")).to_have_text("Stopped")
    kept = page.locator(".answer").text_content()
    assert reply_to(page, "Next") == f"go on|{kept}|Next"


def test_errors_are_shown_and_lose_no_text(visit, server):
    page = visit(server)
    assert reply_to(page, "fail") == "fail"
    expect(page.get_by_role("alert")).to_contain_text("the drive broke")
    say(page, too_long := "a " * 11_000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value(too_long)


def test_a_key_is_asked_for_and_shows_only_its_own_figures(visit):
    with serving_talker("--api-key", "ann", "--api-key", "bob") as server:
        assert server.http.post(CHAT, json=ask("Hi"), headers={"x-api-key": "bob"}).is_success
        page = visit(server)
        page.get_by_label("API key").fill("eve")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("refused that key")
        page.get_by_label("API key").fill("ann")
        page.keyboard.press("Enter")
        expect(page.locator("#speed")).to_contain_text(re.compile(r"tok/s\s*0 tokens so far"))
        for name in "memory", "hits", "reads":
            expect(figure(page, name)).to_have_text("Hidden")
        assert reply_to(page, "Hello") == "Hello"


def test_a_browser_reads_replies_from_an_allowed_origin_only(browser, server):
    """The first server's /health stands in for another site, under each of its two names."""
    call = """([url, body]) => fetch(url, {method: "POST", body: JSON.stringify(body), headers: {
        "Authorization": "Bearer ann", "Content-Type": "application/json", "X-Stainless-OS": "x",
    }}).then((response) => response.status, () => "blocked")"""
    sites = server.url, server.url.replace("127.0.0.1", "localhost")
    with serving_talker("--api-key", "ann", "--allow-origin", sites[0]) as other:
        page = browser.new_page()
        for site, expected in zip(sites, (200, "blocked"), strict=True):
            page.goto(f"{site}/health")
            assert page.evaluate(call, [other.url + CHAT, ask("Hi")]) == expected
        page.close()
