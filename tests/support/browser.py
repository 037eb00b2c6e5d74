"""Headless Chromium, and the chat page in it."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

_QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")
# Left alone, Chromium spends most of its time on starting processes, for each page and for its own toolbar.
_THRIFTY = (
    "--disable-features=BackForwardCache,RenderDocument,SpareRendererForSitePerProcess,WebUIOmniboxPopup,"
    "WebUIOmniboxAimPopup,InitialWebUI,PreloadTopChromeWebUI",
    "--disable-site-isolation-trials",
    "--disable-extensions",
    "--window-size=1000,720",
)


@contextmanager
def chromium(profile):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    for flag in (
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--lang=en-US",
        f"--user-data-dir={profile}",
        *_QUIET,
        *_THRIFTY,
    ):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.set_script_timeout(120)  # only to keep a broken test from hanging
        yield browser


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def open(self, url):
        self.browser.get(str(url))
        self._wait_until_ready()

    def reload(self):
        self.browser.refresh()
        self._wait_until_ready()

    def _wait_until_ready(self):
        self.wait_for(
            "$('#log').ariaBusy === 'false' && ($('#about').textContent !== 'connecting…' || $('#problem').innerText)"
        )

    @contextmanager
    def other_tab(self, url):
        """Go to a new tab at `url`, and yield a function that switches between the two. The first stays open."""
        tabs = [self.browser.current_window_handle]
        self.browser.switch_to.new_window("window")
        other = self.browser.current_window_handle
        tabs.append(other)

        def switch():
            tabs.reverse()
            self.browser.switch_to.window(tabs[-1])

        try:
            self.open(url)
            yield switch
        finally:
            tabs.remove(other)
            self.browser.switch_to.window(other)
            self.browser.close()
            self.browser.switch_to.window(tabs[0])

    def forget(self):
        """Leave the page, and clear all that it stored."""
        origin = self.run("sessionStorage.clear(); Storage.prototype.setItem = () => {}; return origin")
        self.browser.get("about:blank")
        self.devtools("Storage.clearDataForOrigin", origin=origin, storageTypes="indexeddb,local_storage")

    def devtools(self, command, **parameters):
        return self.browser.execute_cdp_cmd(command, parameters)

    def outcome(self, body, *arguments):
        """Run the body of an asynchronous function, and return its result."""
        return self.run(f"return (async () => {{ {body} }})()", *arguments)

    def click(self, selector):
        self.find(selector).click()

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map((node) => node.innerText)", selector)

    def wait_for(self, expression):
        """In the page, which costs far less than asking it again and again. `$` finds an element."""
        self.browser.execute_async_script(
            "const $ = (selector) => document.querySelector(selector), "
            "texts = (selector) => [...document.querySelectorAll(selector)].map((node) => node.innerText), "
            f"check = () => ({expression}) ? arguments[0]() : setTimeout(check, 20); check()"
        )

    def wait_for_texts(self, selector, texts):
        self.wait_for(f"JSON.stringify(texts({json.dumps(selector)})) === JSON.stringify({json.dumps(texts)})")

    def wait_for_text(self, selector, text):
        self.wait_for(f"$({json.dumps(selector)})?.innerText.includes({json.dumps(text)})")

    def wait_for_reply(self):
        self.wait_for("$('#stop').hidden && !texts('.raw').join('').trim()")

    def wait_until_stored(self):
        self.outcome("await (await import('./storage/library.js')).saveWaiting()")

    @property
    def draft(self):
        return self.find("#text").get_property("value")

    @property
    def focus(self):
        return self.run("return document.activeElement.id")

    def paste(self, text):
        """Into whatever has the focus."""
        self.devtools("Input.insertText", text=text)

    def paste_image(self, png):
        """Through the browser's clipboard."""
        self.click("#text")  # only then may a page write to it
        self.browser.execute_async_script(
            "const blob = new Blob([new Uint8Array(arguments[0])], {type: 'image/png'});"
            "navigator.clipboard.write([new ClipboardItem({'image/png': blob})]).finally(arguments[1])",
            list(png),
        )
        self.press(Keys.SHIFT, Keys.INSERT)

    def clipboard(self):
        """Return its text, by way of the message box."""
        self.find("#text").clear()
        self.find("#text").send_keys(Keys.SHIFT, Keys.INSERT)
        return self.draft

    def drop(self, *paths):
        data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            self.devtools("Input.dispatchDragEvent", type=kind, x=400, y=200, data=data)

    def press(self, *keys):
        self.browser.switch_to.active_element.send_keys(*keys)

    def send(self, text):
        self.paste(text)
        self.press(Keys.ENTER)

    def say(self, text):
        self.send(text)
        self.wait_for_reply()

    def come_back(self):
        """To the tab, which makes the page look at the server now rather than in a few seconds."""
        self.run("document.dispatchEvent(new Event('visibilitychange', {bubbles: true}))")
