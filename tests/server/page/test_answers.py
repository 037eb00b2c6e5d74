"""The chat page in headless Chromium: how an answer is shown."""

from selenium.webdriver import ActionChains
from support.scripted import hold_after

from ggtool.server.http.page import MAX_MARKDOWN_BYTES

HTML = '<img src=x onerror="document.title=1"><script>document.title=2</script> <b>é</b>'


def test_markdown_is_formatted_and_can_be_copied(page, http):
    http.script = "# Plan\n\n1. a\n2. `b`\n\n|x|y|\n|-|-:|\n|1|2|\n\n```py\nif a < b:\n\n    c()\n```\nEnd"
    page.say("Hello")
    assert page.texts(".answer :is(h1, ol > li, th, td)") == ["Plan", "a", "b", "x", "y", "1", "2"]
    assert page.find("td:last-child").value_of_css_property("text-align") == "right"

    def copied(button):
        page.click(button)
        page.wait_for_text(button, "Copied")
        return page.clipboard()

    assert copied(".code .copy") == "if a < b:\n\n    c()"
    page.run("delete Navigator.prototype.clipboard")  # as over plain HTTP from another machine
    assert copied(".assistant > .actions .copy") == http.script


def test_text_is_shown_as_written_and_formulas_are_typeset(page, http):
    as_written = r"2*3*4 = 12, __init__.py, C:\Users\me\.cache, $5 and $10"
    http.script = as_written + "\n\n" + r"\( A \), $x^*$ and $y^*$ \[ a &= \frac{1}{2} \\ &= b \]"
    page.say("Hello")
    assert page.texts(".answer p")[0] == as_written
    typeset = page.run("return [...document.querySelectorAll('math')].map((math) => math.textContent)")
    assert typeset == ["A", "x∗", "y∗", "a=12=b"]
    numerator, denominator = (page.find(f"mfrac > :nth-child({index})").rect for index in (1, 2))
    assert numerator["y"] + numerator["height"] <= denominator["y"]
    assert page.find("mtd").value_of_css_property("text-align") == "right"  # so the page's policy lets its styles be


def test_copy_works_on_a_code_block_that_grows_and_scrolls_during_the_click(page, http):
    http.script = "```\n" + "^\n" * 100
    hold_after(http, 10)
    page.send("Hello")
    page.wait_for("$('.code .copy') && !$('.raw').textContent")
    ActionChains(page.browser, duration=0).click_and_hold(page.find(".code .copy")).perform()
    hold_after(http, 150)
    page.wait_for("$('pre').textContent.length > 140 && !$('.raw').textContent")
    ActionChains(page.browser, duration=0).release().perform()
    page.wait_for_text(".code .copy", "Copied")
    assert page.clipboard().startswith("^\n" * 70)


def test_text_never_becomes_markup_or_a_fetched_image(page, http):
    elsewhere = f"http://localhost:{http.base_url.port}/health"
    http.script = f"<think>{HTML}</think>{HTML}\n\n![picture]({elsewhere}) [a](javascript:b)\n```\n{HTML}"
    page.say(f"**{HTML}**")
    assert page.texts(".user, .answer p, pre") == [f"**{HTML}**", HTML, "!picture [a](javascript:b)", HTML]
    assert not page.find(".thought").is_displayed()
    page.click("summary")
    assert page.texts(".thought") == [HTML] and page.texts("body :is(img, script, b, i)") == []
    assert page.texts("main a") == ["picture"] and page.find("main a").get_attribute("href") == elsewhere
    assert page.browser.title.endswith(" · <i>tiny</i>") and page.texts(".row span")[0].startswith("**<img src=x")


def test_a_long_reply_is_rendered_about_once_and_past_the_limit_stays_plain(page):
    """Fed to the view itself, since the tiny model would take long to write it."""
    paragraphs, code = [f"{index} {'😀' * 201}" for index in range(200)], "😀" * (MAX_MARKDOWN_BYTES // 4)
    text = "".join(f"*{paragraph}*\n\n" for paragraph in paragraphs)
    page.outcome(
        """const old = fetch;
        window.sent = [];
        fetch = (url, how) => old(url, how).then((reply) => {
          if (url === "markdown") sent.push({size: [...how.body].length, status: reply.status});
          return reply;
        });
        window.view = new (await import("./views/markdown.js")).MarkdownView();
        view.finish();
        view.startRendering();"""
    )
    page.run("for (const character of arguments[0]) view.append(character)", text)
    page.wait_for("!view.node.querySelector('.raw').textContent")
    assert page.run("return [...view.node.querySelectorAll('em')].map((em) => em.textContent)") == paragraphs
    assert len(text) <= sum(call["size"] for call in page.run("return sent")) < 1.1 * len(text)
    page.run("view.append(arguments[0])", f"```\n{code}")
    page.wait_for("sent.at(-1).status === 413")
    page.run("view.append(' *End*')")
    assert page.run("return view.node.querySelector('pre').textContent") == f"{code} *End*"
