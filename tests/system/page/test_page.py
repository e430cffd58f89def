"""The router's page in headless Chromium."""

import json
import os
import re
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.stack import wait_for
from tests.services.server import SMALL, Server, engine_of, frozen

HTML = '<img src=x onerror="document.title=1"><script>document.title=2</script><b>bold</b> &amp;'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(agent_folder):
    flags = (*SMALL, "--kv-memory=32MiB", "--host-kv-memory=32MiB", f"--served-model-name={HTML}")
    flags += ("--link-timeout=120",)  # a frozen worker is not given up
    with Server(agent_folder, *flags, TRANSOM_API_KEY="tenant", TRANSOM_ADMIN_KEY="sesame") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "install Chromium, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[offline])


@pytest.fixture
def page(browser, server):
    # Without the page's own policy, so that it is the script which must keep text as text.
    with browser.new_context(bypass_csp=True) as context:
        page, urls, errors = context.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_have_text("the API key is missing or wrong")
        page.get_by_label("API key").fill("sesame")
        expect(page.get_by_role("alert")).to_be_hidden()
        yield page
        assert errors == [] and all(url.startswith(server.url) for url in urls)


def say(page, message, **fields):
    """The real server answers. The fields steer its untrained model."""
    page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
        times=1,
    )
    page.get_by_label("Message").fill(message)
    page.get_by_label("Message").press("Enter")


def reported(page, field):
    return page.locator(".report").last.locator(f"dt:text-is('{field}') + dd")


def test_it_shows_workers_memory_reports_and_the_hit_rate(page):
    expect(page.locator("#workers .ready")).to_have_count(2)
    say(page, "Tell me about windows and pages. " * 4, max_tokens=8)
    expect(reported(page, "device_tokens")).to_have_text("0")
    expect(page.locator("#workers")).to_contain_text(reported(page, "decode_worker").inner_text())
    say(page, "And more?", max_tokens=8)
    expect(page.locator(".report")).to_have_count(2)
    hit, prompts = (
        int(reported(page, "device_tokens").inner_text()),
        page.locator("dt:text-is('prompt_tokens') + dd"),
    )
    assert hit > 0
    expect(page.locator("#hit-rate")).to_have_text(
        f"{100 * hit / sum(map(int, prompts.all_inner_texts())):.1f}%"
    )
    expect(page.locator("#workers .cached").first).not_to_have_css("width", "0px")
    expect(page.locator("#workers small").first).to_have_text(re.compile(r"full \d+%, window [1-9]\d*%"))


def test_html_from_the_model_the_user_and_the_server_stays_text(page):
    schema = {
        "type": "json_schema",
        "json_schema": {"name": "html", "schema": {"const": HTML.replace('"', "'")}},
    }
    say(page, HTML, response_format=schema, max_tokens=400, chat_template_kwargs={"enable_thinking": False})
    expect(page.locator(".report")).to_have_count(1)
    assert json.loads(page.locator(".assistant .text").text_content()) == HTML.replace('"', "'")
    assert page.locator(".user").text_content() == page.locator("#model").text_content() == HTML
    say(page, "again", model=HTML + "!")
    expect(page.locator(".assistant .error")).to_contain_text(HTML)
    expect(page.get_by_label("Message")).to_have_value("again")
    assert page.locator("body :is(img, script, b)").count() == 0 and page.title() == "Transom"


def test_stop_ends_the_work_and_a_lost_router_is_named(page, server):
    workers = server.http.get("/status", headers={"authorization": "Bearer sesame"}).json()["workers"]
    [engine] = [engine_of(worker) for worker in workers if worker["role"] == "decode"]

    def shows_text_after_a_moment_of_work():
        engine.resume()
        time.sleep(0.01)
        engine.suspend()
        return page.locator(".assistant").inner_text().strip()

    with frozen(engine):  # or the answer could end before a slow browser has pressed Stop
        say(page, "Go on", ignore_eos=True, max_tokens=4000)
        wait_for(shows_text_after_a_moment_of_work)
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        wait_for(lambda: server.metric("requests_total", outcome="cancelled") == 1)
    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_role("log")).to_be_empty()
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_have_text("the router does not answer")


def test_a_burst_of_tokens_is_laid_out_by_the_frame_and_followed_to_its_end(page):
    event = json.dumps({"choices": [{"delta": {"content": "word\n"}}]})
    body = f"data: {event}\n\n" * 2000 + "data: [DONE]\n\n"
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    browser = page.context.new_cdp_session(page)
    browser.send("Performance.enable")
    page.get_by_label("Message").fill("Hello")
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".assistant")).to_have_text("word " * 2000)
    page.wait_for_function("turns.scrollHeight - turns.scrollTop - turns.clientHeight < 2")
    counts = {each["name"]: each["value"] for each in browser.send("Performance.getMetrics")["metrics"]}
    assert counts["LayoutCount"] < 200


def test_a_reader_who_scrolls_up_between_a_token_and_its_frame_stays_there(page):
    top = page.evaluate("""async () => {
        let stream;
        const [real, body] = [fetch, new ReadableStream({ start: (controller) => (stream = controller) })];
        window.fetch = async (path, options) => (options.body ? new Response(body) : real(path, options));
        const frame = () => new Promise(requestAnimationFrame);
        const shown = (content) => new Promise((resolve) => {
            new MutationObserver(resolve).observe(turns, { subtree: true, characterData: true });
            const event = JSON.stringify({ choices: [{ delta: { content } }] });
            stream.enqueue(new TextEncoder().encode(`data: ${event}\\n\\n`));
        });
        message.value = "Hello";
        chat.requestSubmit();
        await shown("word\\n".repeat(200)).then(frame);
        const followed = turns.scrollTop;
        await shown("more");
        turns.scrollTop = 0;
        await frame();
        return { followed, left: turns.scrollTop };
    }""")
    assert top["followed"] > 0 and top["left"] == 0


def test_a_tenant_chats_through_keep_alives_and_sees_no_workers(page):
    page.get_by_label("API key").fill("tenant")
    expect(page.get_by_text("shown with the admin key")).to_be_visible()
    expect(page.locator("#workers")).to_be_hidden()
    expect(page.get_by_role("alert")).to_be_hidden()

    def after_a_keep_alive(route):
        answer = route.fetch(post_data=json.dumps(route.request.post_data_json | {"max_tokens": 4}))
        route.fulfill(content_type="text/event-stream", body=f": keep-alive\n\n{answer.text()}")

    page.route("**/v1/chat/completions", after_a_keep_alive)
    page.get_by_label("Message").fill("Hello")
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".report")).to_have_count(1)
    page.get_by_label("API key").fill("sesame")
    expect(page.locator("#workers .ready").first).to_be_visible()


def test_it_works_under_its_own_security_policy(browser, server):
    with browser.new_context() as context:
        page = context.new_page()
        assert "default-src 'self'" in page.goto(server.url).headers["content-security-policy"]
        page.get_by_label("API key").fill("sesame")
        expect(page.locator("#workers .bar")).to_have_count(4)
