"""With default settings no other site can use the server, and no key can learn another's prompts."""

import os

import pytest
from support.platforms import IS_WINDOWS
from support.scripted import scripted_server

from ggtool.recipe.schema import Settings
from ggtool.resolve.text_model import with_files_read
from ggtool.server.http.router import Router

OWN = ["http://localhost:3000", "https://127.0.0.1", "http://[::1]:5173", "http://tauri.localhost"]
APPS = ["app://obsidian.md", "tauri://localhost", "vscode-webview://1abc"]
FOREIGN = ["https://site.example", "null", "http://localhost.site.example", "http://127.0.0.1.site.example", "http://"]


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GGTOOL_CACHE", str(folder))
        with scripted_server(["one", "two"], slot_save_path=str(folder), cache_disk=1 << 30, parallel=1) as http:
            http.script, http.folder = "a", folder
            yield http


def post(http, key, path, **body):
    return http.post(path, json=body, headers={"x-api-key": key})


def n_cached(http, key, text):
    return post(http, key, "/completion", prompt=text * 300, n_predict=1).json()["timings"]["cache_n"]


@pytest.mark.parametrize("origin", FOREIGN)
def test_without_a_key_other_sites_are_refused_with_the_flag_to_pass(scripted, origin):
    preflight = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    for reply in (scripted.get("/props", headers={"Origin": origin}), scripted.options("/tokenize", headers=preflight)):
        assert reply.status_code == 403 and "access-control-allow-origin" not in reply.headers
        assert f"--cors-origins {origin}" in reply.json()["error"]["message"]


def test_pages_of_this_machine_and_installed_apps_are_served(scripted):
    for origin in (*OWN, *APPS, str(scripted.base_url).rstrip("/")):
        reply = scripted.get("/props", headers={"Origin": origin})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "*")


def test_with_a_key_any_site_is_served(keyed):
    assert keyed.get("/props", headers={"Origin": FOREIGN[0], "x-api-key": "one"}).status_code == 200


def test_keys_share_no_cache(keyed):
    assert [n_cached(keyed, key, "x") for key in ("one", "two", "one")] == [0, 0, 299]


def test_a_slot_is_saved_only_by_its_key_and_belongs_to_whoever_restores_it(keyed):
    n_cached(keyed, "one", "y")
    assert "another API key" in post(keyed, "two", "/slots/0?action=save", filename="s").json()["error"]["message"]
    assert post(keyed, "one", "/slots/0?action=save", filename="s").status_code == 200
    assert IS_WINDOWS or (keyed.folder / "s").stat().st_mode & 0o777 == 0o600
    n_cached(keyed, "two", "z")
    assert list(keyed.folder.glob("prompts/*/*.p*"))
    assert post(keyed, "one", "/slots/0?action=erase").json()["n_erased"] == 300
    assert not list(keyed.folder.glob("prompts/*/*.p*"))
    assert post(keyed, "one", "/slots/0?action=restore", filename="s").status_code == 200
    assert [n_cached(keyed, key, "y") for key in ("two", "one")] == [0, 299]


def test_another_site_cannot_send_a_get_from_a_tag(scripted):
    def status(mode):
        return scripted.get("/props", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": mode}).status_code

    assert (status("no-cors"), status("navigate")) == (403, 200)


@pytest.mark.skipif(IS_WINDOWS, reason="Windows has no /dev/fd")
def test_a_piped_template_outlasts_a_sleep():
    reading, writing = os.pipe()
    os.write(writing, b"[{{ messages }}]"), os.close(writing)
    router = Router(Settings(model="a.gguf", chat_template_file=f"/dev/fd/{reading}", sleep_idle_seconds=1))
    os.close(reading)
    assert with_files_read(router.only_model.read_launch().settings).chat_template == "[{{ messages }}]"
