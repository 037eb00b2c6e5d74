import pytest
from support.browser import Page, chromium
from support.files import ENCODER
from support.processes import wait_until
from support.scripted import scripted_server

from ggtool.text.chat_template import NAMED_TEMPLATES


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="package")
def one_server():
    template = NAMED_TEMPLATES["chatml"] + "{{ '' if enable_thinking else '(no thought)' }}"
    images = {"mmproj": str(ENCODER), "image_max_tokens": 64}
    with scripted_server(alias="<i>tiny</i>", temp=0.25, ctx_size=1024, chat_template=template, **images) as http:
        yield http


@pytest.fixture
def blank(browser):
    """Every test also checks that the page raised nothing, broke none of its policy, and fetched only its own."""
    page = Page(browser)
    yield page
    origin, *fetched = page.run("return [origin, ...performance.getEntriesByType('resource').map(({name}) => name)]")
    page.forget()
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
