import tomllib
from dataclasses import asdict, fields, replace
from pathlib import Path

import pytest
from support.files import DATA

from ggtool.engine.settings import EngineSettings
from ggtool.errors import GgtoolError
from ggtool.hub.published import PUBLISHED
from ggtool.recipe.engine_keys import EngineKeys
from ggtool.recipe.files import bundled_recipes, load_recipe, resolve_settings
from ggtool.recipe.schema import Settings, flag_of


def recipe_of(tmp_path, content):
    path = tmp_path / "my recipe.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def test_bundled_recipes_are_described_and_valid():
    recipes = {recipe.name: recipe for recipe in bundled_recipes()}
    assert recipes.keys() >= {"demo", "cpu"} and all(recipe.description for recipe in recipes.values())
    assert resolve_settings("demo", {}).model == "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
    assert resolve_settings("cpu", {}).backend == "cpu"


@pytest.mark.parametrize("path", sorted(DATA.glob("recipes-*/*")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_recipe_reads_whole_and_its_name_keeps_its_model(path):
    written = tomllib.loads(path.read_text("utf-8"))
    for key in ("version", "description", "keep_head_type"):
        written.pop(key, None)
    if "vram" in written:
        written["vram"] = int(written["vram"].removesuffix("GiB")) << 30
    if path.stem == "auto":
        written["model"] = PUBLISHED["bonsai-2.5"].source
    assert resolve_settings(str(path), {}) == Settings(**written)
    bundled = resolve_settings(path.stem, {})
    assert all(getattr(bundled, key) == written.get(key) for key in ("model", "head", "ctx_size", "vram"))


@pytest.mark.parametrize("lines", ["version = 1\nkeep_head_type = 'Q8_0'", "keep-head-type = 'Q8_0'"])
def test_a_recipe_of_version_1_loses_only_keep_head_type(tmp_path, lines):
    assert load_recipe(recipe_of(tmp_path, f"{lines}\nhead_type = 'Q4_0'")).settings == {"head_type": "Q4_0"}


def test_flags_beat_the_recipe_which_beats_the_defaults(tmp_path):
    settings = resolve_settings(recipe_of(tmp_path, "port = 1\ntemp = 1\nseed = 5"), {"port": 2, "temp": 0.0})
    assert settings == Settings(port=2, temp=0, seed=5)


def test_a_recipe_reads_the_same_however_it_was_saved_or_typed(tmp_path):
    clean = 'ctx_size = 4096\ncache_type_k = "q4_0"\nmodel = "my models/a.gguf"\n'
    clean += 'vram = "12GB"\nhead_type = "Q4_0"\nhead = "hf:me/b@v1"\nrepack_cache = "off"\n'
    typed = "\ufeff# mine\r\nversion = '1'\r\nctx-size='4096'\r\n\r\n"
    typed += "vram = '12 GiB'\r\nhead-type = 'q4_0'\r\nhead = 'hf:me/b@v1'\r\nrepack_cache = false\r\n"
    typed += "  cache-type-k = 'Q4_0'\r\nmodel = './my models/a.gguf'"
    expected = {"ctx_size": 4096, "cache_type_k": "q4_0", "model": str(tmp_path / "my models/a.gguf")}
    expected |= {"vram": 12 << 30, "head_type": "Q4_0", "head": "hf:me/b@v1", "repack_cache": "off"}
    assert [load_recipe(recipe_of(tmp_path, text)).settings for text in (clean, typed)] == [expected] * 2
    assert load_recipe(recipe_of(tmp_path, 'model = "~/a.gguf"')).settings["model"] == str(Path.home() / "a.gguf")
    assert load_recipe(recipe_of(tmp_path, 'head = "~no one.gguf"')).settings["head"] == str(tmp_path / "~no one.gguf")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ctx_sise = 1", "unknown key 'ctx_sise'; did you mean 'ctx_size'"),
        ("ctk = 'q4_0'", "did you mean 'cache_type_k'"),
        ("temperature = 1", "did you mean 'temp'"),
        ("top_p = 1.5", "top_p: 1.5 should be less than or equal to 1"),
        ("temp = nan", "temp: nan"),
        ("threads = true", "threads: true and false"),
        ("threads = 1.5", "threads: 1.5 should be a valid integer"),
        ("cache_type_v = 'q5_0'", "'q5_0' is not one of f16, q8_0"),
        ("top-k = 1\ntop_k = 2", "top_k is set twice"),
        ("[server]\nport = 1", r"\[server\] is a table"),
        ("port = 1\nhost = localhost", "not valid TOML.*line 2.*'host = localhost'"),
        ("port =\u00a01\n", r"'port =\\xa01'"),
        ('model = "C:\\Users\\a.gguf"', "Windows path in single quotes"),
        ("version = 3", "recipe version 3 is not supported"),
        ("version = 2\nkeep_head_type = 'Q8_0'", "unknown key 'keep_head_type'"),
        ("port = 1".encode("utf-16"), "UTF-8"),
        ("#" * (1 << 20 | 1), "limit of 1,048,576 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_recipe_names_the_key_and_the_fix(tmp_path, content, message):
    with pytest.raises(GgtoolError, match=message):
        load_recipe(recipe_of(tmp_path, content))


def test_a_misspelt_name_suggests_a_bundled_recipe():
    with pytest.raises(GgtoolError, match="nearest bundled recipe is 'demo'"):
        load_recipe("deno")


def test_every_setting_is_in_the_manual():
    reference = (Path(__file__).parents[2] / "docs/reference.md").read_text("utf-8")
    assert [setting.name for setting in fields(Settings) if f"| `{flag_of(setting.name)}`" not in reference] == []


@pytest.mark.parametrize("key", [key.name for key in fields(EngineKeys)])
def test_each_runtime_key_sets_one_field_of_the_engine(key):
    defaults, changed = asdict(EngineSettings()), asdict(replace(Settings(), **{key: 12345}).engine())
    assert len([name for name in defaults if changed[name] != defaults[name]]) == 1
