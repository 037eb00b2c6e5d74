"""`ggtool bench --spec` and `ggtool tune`."""

import tomllib
from dataclasses import replace

import pytest
from support.engines import DFLASH2
from support.files import TRUNK
from support.processes import ggtool, ggtool_json

from ggtool.cli.draft_bench import print_comparison, read_prompts
from ggtool.engine.run import round as rounds
from ggtool.errors import GgtoolError
from ggtool.measure.tune import recipe_text
from ggtool.recipe.files import resolve_settings
from ggtool.recipe.schema import Settings


@pytest.fixture
def prompt(tmp_path):
    (path := tmp_path / "my prompt.txt").write_bytes("\ufeffWhy does the river\r\nturn north?".encode())
    return path


def test_every_drafter_that_the_files_offer_is_compared(grafted, prompt):
    results = ggtool_json(
        "bench", "--spec", "-m", grafted, "-md", DFLASH2, "-f", prompt, "-n", 12, "-r", 1, "--temp", 0.7
    )
    assert {result["settings"]["spec_type"] for result in results} == {
        *("none", "auto", "ngram-mod", "draft-mtp", "draft-mtp-adaptive", "draft-dflash"),
        *("ngram-mod,draft-mtp", "ngram-mod,draft-dflash"),
    }
    assert all(result["same_text"] and result["tokens"] == 12 for result in results)
    assert (results[0]["speed_up"], results[0]["tokens_per_pass"]) == (1, 1)
    assert all(r["tokens_per_pass"] == 11 / (11 - r["accepted"]) for r in results) and any(
        r["accepted"] for r in results
    )


def test_a_changed_text_is_reported_and_fails(grafted, prompt, monkeypatch, capsys):
    def skewed(job, draft, *rest, right=rounds._verify_rules):
        return [replace(rule, temperature=9.0 * bool(draft)) for rule in right(job, draft, *rest)]

    monkeypatch.setattr(rounds, "_verify_rules", skewed)
    with pytest.raises(GgtoolError, match="drafting changed the text"):
        print_comparison(Settings(model=str(grafted), backend="cpu", temp=0), [prompt], 8, 1, as_json=False)
    assert "DIFFERS  --spec-type draft-mtp --spec-draft-n-max 2" in capsys.readouterr().out


def test_a_prompt_file_is_read_as_utf8_and_replaces_the_default_prompts(prompt):
    assert read_prompts([prompt]) == {str(prompt): "Why does the river\nturn north?"}
    assert list(read_prompts(None)) == ["prose", "code", "edit"]
    prompt.write_bytes(b"\xff\xfeW\0")
    with pytest.raises(GgtoolError, match="UTF-8"):
        read_prompts([prompt])


def test_tune_writes_a_recipe_that_keeps_the_other_settings(prompt, tmp_path):
    (base := tmp_path / "base.toml").write_text(
        'vram_reserve = "1.5GiB"\nport = 9\nkv_unified = true\nspec_draft_n_max = 9\nmmproj = "absent.gguf"'
    )
    options = ("--recipe", base, "-m", TRUNK.name, "--backend", "cpu", "-f", prompt, "--decode-tokens", 4, "-r", 1)
    ggtool("tune", *options, "-o", (path := tmp_path / "tuned.toml"), cwd=TRUNK.parent)
    tuned = resolve_settings(str(path), {})
    assert (tuned.model, tuned.vram_reserve, tuned.port, tuned.kv_unified) == (str(TRUNK), 3 << 29, 9, True)
    assert tomllib.loads(path.read_text()).keys() >= {"version", "threads", "ubatch_size", "spec_type"}
    assert tuned.spec_draft_n_max is None and tuned.mmproj == str(tmp_path / "absent.gguf")
    assert "would overwrite an input" in ggtool("tune", *options, "-o", prompt, cwd=TRUNK.parent, expect=1).stderr


def test_every_size_survives_a_tuned_recipe(tmp_path):
    settings = Settings(**dict.fromkeys(("vram", "vram_free", "vram_reserve", "ram_free", "cache_disk"), 3 << 29))
    (path := tmp_path / "tuned.toml").write_text(recipe_text(settings, {}))
    assert resolve_settings(str(path), {}) == settings
