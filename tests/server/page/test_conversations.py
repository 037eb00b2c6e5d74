"""The chat page in headless Chromium: what it keeps, across reloads, tabs, versions and files."""

import json
import re
from types import SimpleNamespace

from selenium.webdriver.common.keys import Keys
from support.files import IMAGES
from support.images import FILES, data_url, noise, read_image, saved
from support.processes import wait_until
from support.scripted import hold_after

from ggtool.chat.conversation import Conversation
from ggtool.chat.saved import SavedFiles

TITLES, TURNS = ".row span", ".user, .answer"
PICTURE = data_url(FILES["exact"])


def await_images(page, selector, n_images):
    page.wait_for(f"[...document.querySelectorAll('{selector} img')].filter((i) => i.src).length === {n_images}")


def digests(*files):
    return [read_image(file, max_rows=64).digest for file in files]


def images_seen(http):
    return [picture.digest for picture in http.request_seen.images]


def stored_images(page):
    return page.outcome(
        "return (await import('./storage/database.js')).imageDatabase.read(({images}) => images.getAllKeys())"
    )


def delete_first(page):
    others = page.texts(TITLES)[1:]
    for button in (".row button", "#delete", "#delete-for-good"):
        page.click(button)
    page.wait_for_texts(TITLES, others)


def conversation(*texts, **fields):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return {"format": "ggtool conversation", "version": 1, "messages": messages} | fields


def import_files(page, folder, **contents):
    for name, content in contents.items():
        (folder / f"{name}.json").write_text(content if isinstance(content, str) else json.dumps(content), "utf-8-sig")
    page.find("#import-files").send_keys("\n".join(str(folder / f"{name}.json") for name in contents))


def exported(page, folder, *buttons):
    folder.mkdir()
    page.devtools("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(folder))
    for button in buttons:
        page.click(button)
    [file] = wait_until(lambda: [file for file in folder.glob("*.json") if file.stat().st_size])
    return json.loads(file.read_text("utf-8"))


def test_a_reload_keeps_the_conversation_a_partial_reply_and_the_draft(page, http):
    http.script = "<think>Hm.</think>**One**"
    page.say("First")
    http.script = "Two" + "^" * 100
    hold_after(http, 10)
    page.send("Second")
    page.wait_for_text("article:last-child .answer", "Two^")
    page.paste("Third")
    page.wait_until_stored()
    page.reload()
    page.wait_for_reply()
    assert page.texts(".user") == ["First", "Second"] and page.texts("strong") == ["One"] and page.draft == "Third"
    assert page.texts(".note")[0] == "" and page.texts(".note")[1].startswith("This reply is unfinished")
    http.script, http.holds = "Three", lambda: False
    page.say("")
    assert re.search(r"First.*One.*Second.*Two\^.*Third", http.prompt, re.DOTALL)


def test_a_new_chat_keeps_the_old_one_to_reopen_rename_search_and_delete(page, http):
    http.script = "Kept (whole)" + "^" * 30
    hold_after(http, 15)
    page.send("First")
    page.wait_for_text(".answer", "Kept")
    page.click("#new")  # while its reply goes on
    assert page.texts("article") == []
    http.script, http.holds = "Yes.", lambda: False
    page.say("Second")
    assert "First" not in http.prompt
    page.wait_until_stored()
    page.open(http.base_url)
    assert page.texts(TITLES) == ["Second", "First"] and page.texts("article") == []

    page.click(".row:last-child button")
    page.send("Renamed")
    page.wait_until_stored()
    page.reload()
    page.find("#search").send_keys("kept  (WH")
    page.wait_for_texts(TITLES, ["Renamed"])
    assert page.texts(".row small")[0].startswith("Kept (whole)")
    page.click(".row a")
    page.wait_for_texts(TURNS, ["First", "Kept (whole)" + "^" * 30])
    delete_first(page)
    assert page.texts("article") == []
    page.reload()
    assert page.texts(TITLES) == ["Second"]


def test_two_tabs_lose_no_turn_and_no_picture(page, http):
    page.drop(IMAGES["exact"])
    http.script = "One" + "^" * 30
    hold_after(http, 8)
    page.send("First")
    page.wait_for("location.hash")
    page.wait_until_stored()
    with page.other_tab(page.browser.current_url) as switch:  # during the reply
        http.holds = lambda: False
        turns = ["First", "One" + "^" * 30]
        page.wait_for_texts(TURNS, turns)

        # Both go on from the same place at once.
        http.script, http.holds = "Yes.", lambda: True
        page.send("From the second")
        switch()
        page.send("From the first")
        http.holds = lambda: False
        page.wait_for("texts('.versions').some((text) => text.includes('2 / 2')) && $('#stop').hidden")
        assert page.texts(TURNS) == [*turns, "From the first", "Yes."]
        page.click(".versions:not([hidden]) button")
        page.wait_for_texts(TURNS, [*turns, "From the second", "Yes."])

        switch()
        page.say("Third")
        page.click("#new")
        switch()
        page.wait_for_texts(TURNS, [*turns, "From the second", "Yes.", "Third", "Yes."])
    page.reload()
    page.say("Fourth")
    assert re.search("First.*One.*From the second.*Third.*Fourth", http.prompt, re.DOTALL)
    assert images_seen(http) == digests(FILES["exact"])


def test_a_retry_or_an_edit_replaces_a_turn_in_the_prompt_and_keeps_the_old_one(page, http):
    http.script = "Cut" + "^" * 50
    hold_after(http, 8)
    page.send("Qeustion")
    page.wait_for_text(".answer", "Cut")
    page.press(Keys.ESCAPE)
    page.wait_for_text(".note", "Stopped.")
    http.script, http.holds = "Whole", lambda: False
    page.click(".retry")
    page.wait_for_reply()
    page.say("Next")
    assert "Whole" in http.prompt and "Cut" not in http.prompt

    page.click(".edit")
    page.press(Keys.CONTROL, "a")
    page.say("^" * 1500)  # which is refused
    assert page.find(".editor textarea").get_property("value") == "^" * 1500
    page.find(".editor textarea").send_keys(Keys.CONTROL, "a")
    http.script = "Mended"
    page.say("Question")
    assert "Qeustion" not in http.prompt and "Whole" not in http.prompt
    page.wait_until_stored()
    page.reload()
    assert page.texts(TURNS) == ["Question", "Mended"]
    page.click(".question .versions button")
    page.wait_for_texts(TURNS, ["Qeustion", "Whole", "Next", "Whole"])
    page.click(".assistant .versions button")
    assert page.texts(".answer")[0].startswith("Cut") and page.texts(".note") == ["Stopped."]


def test_images_are_pasted_dropped_chosen_and_removed_and_survive_a_reload(page, http, tmp_path):
    pasted, chosen = saved(noise(0)), tmp_path / "chosen.bmp"
    chosen.write_bytes(saved(noise(1, 128, 96), "BMP"))
    (tmp_path / "notes.png").write_text("no image")
    page.paste_image(pasted)
    page.drop(IMAGES["resized"], IMAGES["exact"], tmp_path / "notes.png")
    page.wait_for_text("#problem", "notes.png is not an image that can be read")
    await_images(page, "#attached", 3)
    page.click("#attached div:nth-child(2) button")
    page.reload()
    page.say("")
    assert images_seen(http) == digests(pasted, FILES["exact"])

    page.wait_until_stored()
    page.reload()
    await_images(page, ".user", 2)
    page.find("#files").send_keys(str(chosen))
    page.say("And this?")
    *earlier, last = http.request_seen.images
    assert [picture.digest for picture in earlier] == digests(pasted, FILES["exact"]) and last.grid == (3, 4)
    assert "<|vision_end|>And this?" in http.prompt and page.texts("#attached img") == []
    assert len(stored_images(page)) == 3
    delete_first(page)
    assert stored_images(page) == []


def test_a_file_is_imported_and_exported_unchanged_and_a_wrong_one_is_named(page, http, tmp_path):
    parts = [{"type": "image_url", "image_url": {"url": PICTURE}}, {"type": "text", "text": "Qué?"}]
    file = conversation(parts, "*This*", title="A/b", model="other")
    file["messages"][1]["reasoning_content"] = "Hm."
    file["messages"].insert(0, {"role": "system", "content": "Its own."})
    import_files(page, tmp_path, right=file)
    page.wait_for_texts(TURNS, ["Qué?", "This"])
    assert exported(page, tmp_path / "out", ".row button", "#export") == file
    in_terminal = SavedFiles(Conversation(SimpleNamespace(description=SimpleNamespace(name="other"))))
    in_terminal.load(*(tmp_path / "out").glob("*.json"))
    in_terminal.save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved").read_bytes()) == file
    page.press(Keys.ESCAPE)
    page.click("#text")
    page.say("More")
    assert "system\nIts own." in http.prompt and images_seen(http) == digests(FILES["exact"])

    remote = [{"type": "image_url", "image_url": {"url": "https://a.example/a.png"}}]
    import_files(page, tmp_path, a="{", b=[], c=conversation("a", version=2), d=conversation(), e=conversation(remote))
    page.wait_for_text("#problem", "e.json")
    causes = ["not JSON", "not a conversation", "version 2", "no messages", "message 1 has a part"]
    assert re.search(".*".join(causes), page.texts("#problem")[0]) and page.texts(TITLES) == ["A/b"]


def test_what_the_last_release_stored_joins_the_list_once(blank, http):
    """That release had a conversation in each tab's storage, the latest in the browser's, and images by id."""
    page = blank
    timings = {"cache_n": 0, "prompt_n": 20, "predicted_n": 3, "predicted_per_second": 12.5}
    reply = {
        "role": "assistant",
        "reasoning_content": "Hm.",
        "content": "**Old**",
        "note": "Stopped.",
        "timings": timings,
    }
    own = [{"role": "user", "content": "This tab's", "images": ["1-old"]}, reply | {"model": "then"}]
    latest = [{"role": "user", "content": "The latest"}, reply]
    in_tab, in_browser = {"messages": own, "draft": "Unsent"}, {"messages": latest, "settings": {"system": "Be old."}}
    store = """for (const [storage, values] of [[sessionStorage, arguments[0]], [localStorage, arguments[1]]]) {
          for (const name in values) storage[`ggtool / ${name}`] = JSON.stringify({version: 1, value: values[name]});
        }"""
    page.browser.get(str(http.base_url.join("/health")))
    page.run(store, in_tab, in_browser)
    page.outcome(
        """const request = indexedDB.open("ggtool /", 1);
        request.onupgradeneeded = () => {
          const images = request.result.createObjectStore("images");
          for (const id of ["1-old", "1-stray"]) images.put(arguments[0], id);
        };
        await new Promise((resolve) => (request.onsuccess = resolve));
        request.result.close();""",
        PICTURE,
    )
    page.open(http.base_url)
    page.wait_for_texts(".user, summary, strong, .note", ["This tab's", "Reasoning", "Old", "Stopped."])
    assert sorted(page.texts(TITLES)) == ["The latest", "This tab's"] and "then · 12.5 tok/s" in page.texts(".facts")[0]
    wait_until(lambda: stored_images(page) == ["1-old"])
    assert page.run("return [sessionStorage, localStorage].some((storage) => 'ggtool / messages' in storage)") is False

    page.run(store, {"messages": own}, {})  # as in a second tab that had the same one
    page.reload()
    page.say("")
    assert re.search("Be old.*This tab's.*Old.*Unsent", http.prompt, re.DOTALL)
    assert images_seen(http) == digests(FILES["exact"]) and len(page.texts(TITLES)) == 2


def test_full_storage_is_named_costs_nothing_stored_and_is_made_good_once_there_is_room(blank, http, tmp_path):
    # Chromium looks at an origin's quota only when it first writes there, so this test has an origin of its own.
    page, origin = blank, f"http://localhost:{http.base_url.port}"
    page.devtools("Storage.overrideQuotaForOrigin", origin=origin, quotaSize=1_000_000)
    page.open(origin)
    first, second = conversation("First", "a"), conversation("Second", "b")
    for seed, file in enumerate((first, second)):
        file["messages"][1]["reasoning_content"] = data_url(saved(noise(seed, 400, 400)))  # 640 kB that do not compress
        import_files(page, tmp_path, file=file)
        page.wait_for_text(".user", file["messages"][0]["content"])
    assert "storage is full" in page.texts("#unsaved")[0]
    assert exported(page, tmp_path / "out", "#export-unsaved")["messages"] == second["messages"]
    with page.other_tab(origin):
        assert page.texts(TITLES) == ["First"]
        page.click(".row a")
        page.wait_for_texts(TURNS, ["First", "a"])
        delete_first(page)
    page.wait_for_texts("#unsaved", [""])
    page.reload()
    assert page.texts(TITLES) == ["Second"]
