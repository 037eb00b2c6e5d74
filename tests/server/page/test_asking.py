"""The chat page in headless Chromium: sending, waiting, settings, models and what goes wrong."""

import re
import shutil
import threading

from selenium.webdriver import ActionChains
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select
from support.files import IMAGES, TRUNK
from support.processes import server, wait_until
from support.scripted import hold_after, hold_now, scripted_server

from ggtool.engine.request import Request


def test_a_message_with_no_reply_yet_returns_to_the_box(page, http):
    hold_now(http)
    page.send("Mine")
    page.wait_for_text(".status", "queue")
    page.paste("Typed since")
    page.click("#stop")
    page.wait_for_reply()
    assert (page.draft, page.texts("article"), page.focus) == ("Mine\n\nTyped since", [], "text")
    page.send("")
    page.wait_for_text(".status", "queue")
    page.reload()
    assert (page.draft, page.texts("article")) == ("Mine\n\nTyped since", [])


def test_a_key_is_asked_for_in_plain_words_and_under_a_prefix(blank):
    page = blank
    with scripted_server(keys=["clé"], api_prefix="/llm", ctx_size=256) as http:
        page.open(http.base_url.join("/llm"))
        assert page.texts("#problem") == ["This server needs its API key. Enter it below."] and page.focus == "key"
        page.send("wrong")
        page.wait_for_text("#problem", "That key is not right. Enter the one")
        page.send("“clé”")
        page.wait_for_text("#problem", "has a quotation mark in it")
        page.send(" clé ")
        page.wait_for("!$('#problem').innerText && $('#unlock').hidden && document.activeElement.id === 'text'")
        http.script = "*Open*"
        page.say("Hello")
        assert page.texts("em") == ["Open"]
        assert http.post("/llm/markdown", content="a").status_code == 401


def test_the_page_outlives_its_server_and_shows_the_next_one(blank):
    page = blank
    with scripted_server(alias="first", ctx_size=256) as http:
        page.open(http.base_url)
        assert page.texts("#model") == ["first"] and not page.find("#picker").is_displayed()
        page.drop(IMAGES["exact"])
        page.wait_for_text("#problem", "This model cannot see images. Start the server with --vision")
        assert page.texts("#attached img") == []
    page.say("Anyone?")
    assert "The server has stopped" in page.texts("#problem")[0] and "Start it again" in page.texts("#problem")[0]
    with scripted_server(port=http.base_url.port, alias="second", ctx_size=512) as http:
        page.come_back()
        page.wait_for("$('#model').innerText === 'second' && !$('#problem').innerText")
        assert page.browser.title == "second" and page.texts("#tiers") == ["Context: 0 of 512"]
        http.script = "Here."
        page.say("")
        assert page.texts(".user, .answer") == ["Anyone?", "Here."]


def test_settings_are_remembered_and_only_those_that_were_set_are_sent(page, http):
    def sent_fields():
        page.run(
            "const old = fetch; fetch = (url, how) => (url.includes('chat') && (window.body = how.body), old(url, how))"
        )
        page.say("Hello")
        always = {"model", "messages", "stream", "timings_per_token", "return_progress"}
        return {key: value for key, value in page.run("return JSON.parse(body)").items() if key not in always}

    assert sent_fields() == {} and "system" not in http.prompt
    page.click("#open-settings")
    assert page.find("[name=temperature]").get_attribute("placeholder") == "0.25"
    page.paste("Be brief.")
    page.find("[name=temperature]").send_keys("0")
    Select(page.find("[name=thinking]")).select_by_value("off")
    page.wait_until_stored()
    page.open(http.base_url)
    assert sent_fields() == {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}
    assert "system\nBe brief." in http.prompt

    page.click("#open-settings")
    page.find("[name=top_p]").send_keys("7", Keys.ESCAPE)
    page.wait_for("document.activeElement.id === 'text'")
    page.send("Unsent")
    assert page.find("#settings").is_displayed() and page.draft == "Unsent"
    page.click("#reset")
    page.press(Keys.ESCAPE)
    page.wait_for("document.activeElement.id === 'text'")
    assert sent_fields() == {}


def test_the_queue_and_the_reuse_of_the_prompt_show(page, http):
    http.script = "^" * 20
    hold_after(http, 2)
    http.engine.submit(Request([1, 2, 3]), lambda event: None)
    page.send("Hello there")
    page.wait_for_text(".status", "Waiting in the queue")
    assert (http.engine.status().n_processing, http.engine.status().n_waiting) == (1, 1)
    http.holds = lambda: False
    page.wait_for_reply()
    assert page.texts(".status") == [""] and "tok/s" in page.texts(".facts")[0]
    page.say("More")
    reused, total = map(int, re.search(r"(\d+) of (\d+) prompt tokens reused", page.texts(".facts")[1]).groups())
    assert total == len(http.request_seen.prompt) and total / 2 < reused < total
    assert page.texts("#tiers") == [f"Context: {total + 21} of 1,024"]


def test_the_mouse_and_keyboard_do_what_they_usually_do(page, http):
    http.script = "^" * 100
    hold_after(http, 5)
    small = page.find("#text").size["height"]
    page.press("a", Keys.SHIFT, Keys.ENTER)
    page.paste("b\nc\nd")
    assert page.draft == "a\nb\nc\nd" and page.find("#text").size["height"] > 2.5 * small
    ActionChains(page.browser, duration=0).double_click(page.find("#send")).perform()
    page.wait_for_text(".answer", "^")
    assert page.find("#stop").is_displayed() and page.focus == "text" and page.find("#text").size["height"] == small
    page.send("Too soon")
    page.press(Keys.ESCAPE)
    page.wait_for_reply()
    assert (page.texts(".user, .note"), page.draft, page.focus) == (["a\nb\nc\nd", "Stopped."], "Too soon", "text")
    wait_until(lambda: not http.engine.status().n_processing)


def test_two_tabs_keep_each_others_settings_and_a_reset_keeps_the_prompt_and_can_be_undone(page, http):
    def values():
        return [page.find(f"[name={name}]").get_property("value") for name in ("system", "top_k")]

    with page.other_tab(http.base_url) as switch:
        page.click("#open-settings")
        page.paste("Be brief.")
        switch()
        page.wait_for("$('[name=system]').value")
        page.click("#open-settings")
        page.find("[name=top_k]").send_keys("7")
    page.reload()
    assert values() == ["Be brief.", "7"]
    page.click("#open-settings")
    page.click("#reset")
    assert values() == ["Be brief.", ""] and page.texts("#reset") == ["Undo reset"]
    page.click("#reset")
    assert values() == ["Be brief.", "7"]


def test_a_full_context_is_named_and_the_chat_goes_on_without_its_start(page, http):
    page.say("^" * 1500)
    assert re.match(
        r"This message is too long: .* 1,5\d\d tokens, and the model holds 1,024", page.texts("#problem")[0]
    )
    assert (page.draft, page.texts("article, #ways-out button")) == ("^" * 1500, [])
    page.find("#text").clear()
    page.click("#text")
    page.say("Oldest" + "^" * 300)
    http.script = "@" * 200
    page.say("^" * 600 + "Newest")
    assert page.texts(".note")[-1].startswith("The context is full")

    http.script = "Went on."
    page.say("go on")
    assert page.texts("#problem")[0].startswith("The context is full") and page.draft == "go on"
    assert page.texts("#ways-out button") == ["Leave out the start", "New chat"]
    page.click("#ways-out button")
    page.wait_for_text("article:last-child .answer", "Went on.")
    page.wait_for_reply()
    assert re.search(r"…\^+Newest.*@+.*go on", http.prompt, re.DOTALL) and "Oldest" not in http.prompt
    assert len(page.texts(".user")) == 3 and "left out" in page.texts(".facts")[-1]
    page.say("And on")
    assert page.texts("#problem") == [""] and "Went on." in http.prompt


def test_a_server_that_hangs_before_or_during_a_reply_shows_the_wait(page, http):
    release = threading.Event()
    http.script = "^" * 20
    hold_after(http, 5)
    http.router.pool.stopping._loop.call_soon_threadsafe(release.wait)
    try:
        page.run("const after = AbortSignal.timeout; AbortSignal.timeout = () => after.call(AbortSignal, 1)")
        page.come_back()
        page.wait_for_text("#problem", "The server does not answer")
        page.send("Hello")
        page.wait_for_text(".status", "Waiting for the server…")
    finally:
        release.set()
    page.wait_for_text(".answer", "^^^^")
    page.run("const now = Date.now; let late = 0; Date.now = () => now() + (late += 60_000)")
    page.wait_for(r"/^Waiting for the server… \d+ s$/.test($('.status').innerText)")


def test_a_folders_models_load_when_asked_and_say_what_they_lack_or_why_they_fail(blank, tmp_path):
    page = blank
    shutil.copy(TRUNK, tmp_path / "plain & small.gguf")
    (tmp_path / "damaged.gguf").write_bytes(TRUNK.read_bytes()[:5000])
    (tmp_path / "a seer.toml").write_text('version = 2\nmodel = "damaged.gguf"\nvision = true')
    flags = ("--backend", "cpu", "-t", 1, "-c", 256, "-n", 4, "--chat-template", "chatml", "--models-max", 2)
    with server("--models-dir", tmp_path, *flags) as http:
        page.open(http.base_url)
        assert page.texts("#picker option") == ["a seer", "damaged", "plain & small"] and page.texts("#lacks") == [""]
        page.click("#open-settings")
        Select(page.find("[name=thinking]")).select_by_value("on")
        page.press(Keys.ESCAPE)
        page.drop(IMAGES["exact"])
        Select(page.find("#picker")).select_by_value("plain & small")
        page.wait_for_text("#lacks", "plain & small cannot see the images in this chat.")
        page.click("#attached button")
        page.reload()
        assert page.browser.title == "plain & small" and page.texts("#about") == ["loads when you send"]
        page.send("Hello")
        page.wait_for_text(".status", "Loading the model")
        page.wait_for_reply()
        assert "plain & small" in page.texts(".facts")[0] and page.texts(".note") == [
            "The reply reached the limit of tokens."
        ]
        assert [model["status"]["value"] for model in http.get("/v1/models").json()["data"]] == [
            "unloaded",
            "unloaded",
            "loaded",
        ]
        page.come_back()
        page.wait_for_text("#lacks", "plain & small does not think, so the settings for that do nothing.")
        assert page.texts("#about") == ["cpu"] and not page.find("[name=thinking]").is_enabled()

        Select(page.find("#picker")).select_by_value("damaged")
        page.say("Hello")
        assert re.fullmatch(
            r"damaged could not be loaded: .*damaged\.gguf: the file is cut short.*", page.texts("#problem")[0]
        )


def test_on_a_phone_targets_fit_a_finger_and_enter_starts_a_line(page, http):
    def small_targets():
        return page.run(
            """return [...document.querySelectorAll("button, select, input, textarea, summary, .row a")]
              .filter((node) => node.checkVisibility() && Math.min(node.offsetWidth, node.offsetHeight) < 44)
              .map((node) => node.outerHTML)"""
        )

    with page.other_tab(http.base_url):  # since a tab's timers stall after it stops being a touch screen
        page.devtools("Emulation.setDeviceMetricsOverride", width=360, height=700, deviceScaleFactor=1, mobile=True)
        page.devtools("Emulation.setTouchEmulationEnabled", enabled=True)
        http.script = f"<think>Hm.</think>```\n{'^' * 60}\n```"
        page.press("a", Keys.ENTER, "b")
        assert page.draft == "a\nb" and page.texts("article") == []
        for button in ("#send", ".retry"):
            page.click(button)
            page.wait_for_reply()
        page.drop(IMAGES["exact"])
        page.click("#open-list")
        assert page.find(".row").is_displayed() and page.texts(".code .copy") == ["Copy"] and small_targets() == []
        page.click(".row a")
        page.click("#open-settings")
        assert small_targets() == [] and not page.find(".row").is_displayed()
        assert page.run("return [innerWidth, document.documentElement.scrollWidth]") == [360, 360]
