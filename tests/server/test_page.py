"""The chat page in headless Chromium."""

import re
import shutil

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select
from support.browser import Page, chromium
from support.files import ENCODER, IMAGES, TRUNK
from support.images import FILES, noise, read_image, saved
from support.processes import server, wait_until
from support.scripted import scripted_server

from ggtool.engine.request import Request
from ggtool.server.http.page import MAX_MARKDOWN_BYTES

HTML = '<img src=x onerror="document.title=1"><script>document.title=2</script> <b>é</b>'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="module")
def one_server():
    with scripted_server(
        alias="<i>tiny</i>", temp=0.25, ctx_size=1024, mmproj=str(ENCODER), image_max_tokens=64
    ) as http:
        yield http


@pytest.fixture
def blank(browser):
    """Every test also checks that the page raised nothing, broke none of its policy, and fetched only its own."""
    page = Page(browser)
    yield page
    origin, *fetched = page.run("return [origin, ...performance.getEntriesByType('resource').map(({name}) => name)]")
    page.run("for (const storage of [localStorage, sessionStorage]) storage.clear(); Storage.prototype.setItem = null")
    assert fetched and all(url.startswith(f"{origin}/") for url in fetched)
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


@pytest.fixture
def http(one_server):
    one_server.script = "Yes."
    yield one_server
    one_server.holds = lambda: False
    wait_until(lambda: one_server.engine.is_idle)


@pytest.fixture
def page(blank, http):
    blank.open(http.base_url)
    return blank


def hold_after(http, n_tokens):
    def holds():
        slot = http.engine.status().slots[0]
        return slot.is_processing and slot.n_decoded >= n_tokens

    http.holds = holds


def hold_now(http):
    """Returns once the engine has stopped taking requests."""
    looks = []
    http.holds = lambda: not looks.append(None)
    wait_until(lambda: looks)


def test_a_reload_keeps_the_conversation_a_partial_reply_and_the_draft(page, http):
    http.script = "<think>Hm.</think>**One**"
    page.say("First")
    http.script = "Two" + "~" * 100
    hold_after(http, 10)
    page.send("Second")
    page.wait_for_text("article:last-child .answer", "Two~")
    page.paste("Third")
    page.browser.refresh()
    page.wait_for_reply()
    assert page.texts(".user") == ["First", "Second"] and page.texts("strong") == ["One"] and page.draft == "Third"
    assert page.texts(".note") == ["", "The reply was interrupted here."]
    http.script, http.holds = "Three", lambda: False
    page.say("")
    assert re.search("First.*One.*Second.*Two~.*Third", http.prompt, re.DOTALL)

    page.run("sessionStorage.clear()")  # as in a new tab
    page.browser.refresh()
    assert page.texts(".user") == ["First", "Second", "Third"]
    page.find("#clear").click()
    page.browser.refresh()
    assert page.texts("article") == []


def test_a_message_with_no_reply_yet_returns_to_the_box(page, http):
    hold_now(http)
    page.send("Mine")
    page.wait_for_text(".status", "queue")
    page.paste("Typed since")
    page.find("#stop").click()
    page.wait_for_reply()
    assert (page.draft, page.texts("article"), page.focus) == ("Mine\n\nTyped since", [], "text")
    page.send("")
    page.wait_for_text(".status", "queue")
    page.browser.refresh()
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
        page.wait_for("$('#problem').hidden && $('#unlock').hidden && document.activeElement.id === 'text'")
        http.script = "*Open*"
        page.say("Hello")
        assert page.texts("em") == ["Open"]
        assert http.post("/llm/markdown", content="a").status_code == 401


def test_a_prompt_that_is_too_long_is_explained_and_kept(page):
    page.say("~" * 1500)
    assert re.fullmatch(
        r"This chat is too long .* 1,5\d\d tokens, and the limit is 1,024\. Shorten your message or start a new chat\.",
        page.texts("#problem")[0],
    )
    assert (page.draft, page.texts("article")) == ("~" * 1500, [])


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
        page.wait_for("$('#model').innerText === 'second' && $('#problem').hidden")
        assert page.browser.title == "second" and page.texts("#tiers") == ["Context: 0 of 512"]
        http.script = "Here."
        page.say("")
        assert page.texts(".user, .answer") == ["Anyone?", "Here."]


def test_several_models_get_a_picker_that_loads_only_the_one_that_is_asked(blank, tmp_path):
    page = blank
    for name in ("one", "two & more"):
        shutil.copy(TRUNK, tmp_path / f"{name}.gguf")
    with server("--models-dir", tmp_path, "--backend", "cpu", "-t", 1, "-c", 256, "-n", 4) as http:
        page.open(http.base_url)
        assert page.texts("#picker option") == ["one", "two & more"] and not page.find("#model").is_displayed()
        Select(page.find("#picker")).select_by_value("two & more")
        page.open(http.base_url)
        assert page.browser.title == "two & more" and page.texts("#about") == ["loads when you send"]
        page.drop(IMAGES["exact"])  # which only the loaded model can refuse
        page.send("Hello")
        page.wait_for_text(".status", "Loading the model")
        page.wait_for_text("#problem", "This model cannot see images")
        page.find("#attached button").click()
        page.say("")
        assert "two & more" in page.texts(".facts")[0] and page.texts("#problem") == [""]
        assert [model["status"]["value"] for model in http.get("/v1/models").json()["data"]] == ["unloaded", "loaded"]
        page.come_back()
        page.wait_for("$('#about').innerText === 'cpu' && $('#tiers').innerText.endsWith(' of 256')")


def test_settings_are_remembered_and_only_those_that_were_set_are_sent(page, http):
    def sent_fields():
        page.run(
            "const old = fetch; fetch = (url, how) => (url.includes('chat') && (window.body = how.body), old(url, how))"
        )
        page.say("Hello")
        always = {"model", "messages", "stream", "timings_per_token", "return_progress"}
        return {key: value for key, value in page.run("return JSON.parse(body)").items() if key not in always}

    assert sent_fields() == {} and "system" not in http.prompt
    page.find("#open-settings").click()
    assert page.find("[name=temperature]").get_attribute("placeholder") == "0.25"
    page.paste("Be brief.")
    page.find("[name=temperature]").send_keys("0")
    Select(page.find("[name=thinking]")).select_by_value("off")
    page.open(http.base_url)
    assert sent_fields() == {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}
    assert "system\nBe brief." in http.prompt

    page.find("#open-settings").click()
    page.find("[name=top_p]").send_keys("7", Keys.ESCAPE)
    page.wait_for("document.activeElement.id === 'text'")
    page.send("Unsent")
    assert page.find("#settings").is_displayed() and page.draft == "Unsent"
    page.find("[type=reset]").click()
    page.open(http.base_url)
    assert sent_fields() == {}


def test_markdown_is_formatted_and_can_be_copied(page, http):
    http.script = "# Plan\n\n1. a\n2. `b`\n\n|x|y|\n|-|-:|\n|1|2|\n\n```py\nif a < b:\n\n    c()\n```\nEnd"
    page.say("Hello")
    assert page.texts(".answer :is(h1, ol > li, th, td)") == ["Plan", "a", "b", "x", "y", "1", "2"]
    assert page.find("td:last-child").value_of_css_property("text-align") == "right"

    def copied(button):
        page.find(button).click()
        page.wait_for_text(button, "Copied")
        page.find("#text").clear()
        page.find("#text").send_keys(Keys.SHIFT, Keys.INSERT)
        return page.draft

    assert copied(".code .copy") == "if a < b:\n\n    c()"
    page.run("delete Navigator.prototype.clipboard")  # as over plain HTTP from another machine
    assert copied(".facts .copy") == http.script


def test_text_never_becomes_markup_or_a_fetched_image(page, http):
    elsewhere = f"http://localhost:{http.base_url.port}/health"
    http.script = f"<think>{HTML}</think>{HTML}\n\n![picture]({elsewhere}) [a](javascript:b)\n```\n{HTML}"
    page.say(f"**{HTML}**")
    assert page.texts(".user, .answer p, pre") == [f"**{HTML}**", HTML, "!picture [a](javascript:b)", HTML]
    assert not page.find(".thought").is_displayed()
    page.find("summary").click()
    assert page.texts(".thought") == [HTML] and page.texts("body :is(img, script, b, i)") == []
    assert page.texts("a") == ["picture"] and page.find("a").get_attribute("href") == elsewhere
    assert page.browser.title == "<i>tiny</i>"


def test_a_long_reply_is_rendered_about_once_and_past_the_limit_stays_plain(page):
    """Fed to the view itself, since the tiny model would take long to write it."""
    paragraphs, code = [f"{index} {'😀' * 201}" for index in range(200)], "😀" * (MAX_MARKDOWN_BYTES // 4)
    text = "".join(f"*{paragraph}*\n\n" for paragraph in paragraphs)
    page.browser.execute_async_script(
        """const [old, done] = [fetch, arguments[0]];
        window.sent = [];
        fetch = (url, how) => old(url, how).then((reply) => {
          if (url === "markdown") sent.push({size: [...how.body].length, status: reply.status});
          return reply;
        });
        import("./markdown.js").then(({MarkdownView}) => done((window.view = new MarkdownView()).finish()));"""
    )
    page.run("for (const character of arguments[0]) view.append(character)", text)
    page.wait_for("!view.node.querySelector('.raw').textContent")
    assert page.run("return [...view.node.querySelectorAll('em')].map((em) => em.textContent)") == paragraphs
    assert len(text) <= sum(call["size"] for call in page.run("return sent")) < 1.1 * len(text)
    page.run("view.append(arguments[0])", f"```\n{code}")
    page.wait_for("sent.at(-1).status === 413")
    page.run("view.append(' *End*')")
    assert page.run("return view.node.querySelector('pre').textContent") == f"{code} *End*"


def test_the_queue_and_the_reuse_of_the_prompt_show(page, http):
    http.script = "~" * 20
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
    http.script = "~" * 100
    hold_after(http, 5)
    small = page.find("#text").size["height"]
    page.press("a", Keys.SHIFT, Keys.ENTER)
    page.paste("b\nc\nd")
    assert page.draft == "a\nb\nc\nd" and page.find("#text").size["height"] > 2.5 * small
    ActionChains(page.browser, duration=0).double_click(page.find("#send")).perform()
    page.wait_for_text(".answer", "~")
    assert page.find("#stop").is_displayed() and page.focus == "text" and page.find("#text").size["height"] == small
    page.send("Too soon")
    page.press(Keys.ESCAPE)
    page.wait_for_reply()
    assert (page.texts(".user, .note"), page.draft, page.focus) == (["a\nb\nc\nd", "Stopped."], "Too soon", "text")
    wait_until(lambda: not http.engine.status().n_processing)


def test_images_are_pasted_dropped_chosen_and_removed_and_survive_a_reload(page, http, tmp_path):
    def await_images(selector, n_images):
        page.wait_for(f"[...document.querySelectorAll('{selector} img')].filter((i) => i.src).length === {n_images}")

    def digests(*files):
        return [read_image(file, max_rows=64).digest for file in files]

    pasted, chosen = saved(noise(0)), tmp_path / "chosen.bmp"
    chosen.write_bytes(saved(noise(1, 128, 96), "BMP"))
    (tmp_path / "notes.png").write_text("no image")
    page.paste_image(pasted)
    page.drop(IMAGES["resized"], IMAGES["exact"], tmp_path / "notes.png")
    page.wait_for_text("#problem", "notes.png is not an image that can be read")
    await_images("#attached", 3)
    page.find("#attached div:nth-child(2) button").click()
    page.open(http.base_url)
    page.say("")
    assert [picture.digest for picture in http.request_seen.images] == digests(pasted, FILES["exact"])

    page.open(http.base_url)
    await_images(".user", 2)
    page.find("#files").send_keys(str(chosen))
    page.say("And this?")
    *earlier, last = http.request_seen.images
    assert [picture.digest for picture in earlier] == digests(pasted, FILES["exact"]) and last.grid == (3, 4)
    assert "<|vision_end|>And this?" in http.prompt and page.texts("#attached img") == []

    ids = page.run("return JSON.parse(sessionStorage['ggtool / messages']).value[0].images")
    page.find("#clear").click()
    page.open(http.base_url)
    find = "import('./images.js').then(({urlOf}) => Promise.all(arguments[0].map(urlOf))).then(arguments[1])"
    assert page.browser.execute_async_script(find, ids) == [None, None]
