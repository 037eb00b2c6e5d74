"""The chat page in headless Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from support.processes import wait_until
from support.scripted import scripted_server

HTML = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; <b>é</b>'
QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")


@pytest.fixture
def browser(tmp_path):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in ("--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path}", *QUIET):
        options.add_argument(flag)
    if is_root:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def test_the_page_holds_a_conversation(browser):
    def find(selector):
        return browser.find_element(By.CSS_SELECTOR, selector)

    def say(text, script):
        http.script = script
        find("#text").send_keys(text, Keys.ENTER)
        wait_until(lambda: find("#send").is_displayed())

    with scripted_server(keys=["secret"], alias="<i>tiny</i>") as http:
        browser.get(str(http.base_url))
        wait_until(lambda: find("#key").is_displayed())
        find("#key").send_keys("secret", Keys.ENTER)
        wait_until(lambda: find("#model").text == "<i>tiny</i>")

        say("<u>Hello</u>", f"<think>{HTML}</think>{HTML}\n```html\n{HTML}\n```")
        assert [find(part).text for part in (".user", ".answer div", ".answer pre")] == ["<u>Hello</u>", HTML, HTML]
        assert not find(".thought").is_displayed()
        find("summary").click()
        assert find(".thought").text == HTML
        assert not browser.find_elements(By.CSS_SELECTOR, "body :is(img, script, b, u, i)")
        assert browser.title == "<i>tiny</i>" and find("#speed").text.endswith(" tok/s")
        used, size = find("#fast").text.split(" of ")
        assert int(used) > 3 * len(HTML) / 2 and size == "4,096"

        say("More", "Yes.")
        assert HTML in http.prompt and find("article:last-child").text == "Yes."
        browser.execute_script("document.getElementById('text').value = '~'.repeat(5000)")
        say("", "")
        assert "no room for a reply" in find("#problem").text and len(find("#text").get_property("value")) == 5000

        fetched = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
        assert fetched and all(url.startswith(str(http.base_url)) for url in fetched)
