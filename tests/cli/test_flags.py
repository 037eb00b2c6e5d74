"""llama-server's command lines and variables."""

import logging
import os
import re
import shlex
from dataclasses import fields

import pytest
import typer
from support.chats import user
from support.files import TRUNK
from support.processes import ggtool, post, server
from typer.testing import CliRunner

from ggtool import __version__
from ggtool.cli.help import LlamaCommand
from ggtool.cli.options import takes_settings
from ggtool.engine.build.assembly import lay_out
from ggtool.errors import GgtoolError
from ggtool.formats.gguf_read import read_gguf
from ggtool.measure.tune import recipe_text
from ggtool.recipe.llama_flags import foreign_flags
from ggtool.recipe.schema import Settings, flag_of

LAUNCH_SCRIPT = """
--alias bonsai --host 127.0.0.1 --api-key k --metrics -c 2048 -n 24 -np 2 --kv-unified -ngl 99 -ngld all
-fa on --jinja --fit off -ctk q8_0 -ctv q8_0 -ctkd q8_0 -ctvd q8_0 -b 2048 -ub 512 --temp 1.0 --top-p 0.95 --top-k 20
--min-p 0 --spec-type draft-mtp,ngram-mod --spec-draft-n-max 2 --spec-draft-window 16384 --spec-draft-depth-max 24576
--reasoning on --chat-template-kwargs '{"word": "flag"}' --reasoning-effort medium --reasoning-budget 20480
--reasoning-budget-message "Now answer." --reasoning-effort-allow medium --reasoning-effort-fallback medium
--reasoning-max-tokens-floor 24576 --cache-ram 8192 --ctx-checkpoints 32 --kv-vram-cells 1024 --spec-lookup-n-max 32
--backend-sampling --prio 2 --poll 100 --media-path absent --image-max-tokens 1024
--no-mmproj --webui-config-file absent.json
--spec-draft-n-max-tail 4 --kv-mean-center absent.gguf"""


def settings_of(line="", **variables):
    app, found = typer.Typer(), []

    @app.command(cls=LlamaCommand)
    @takes_settings("Model", "Runtime", "Drafting", "Sampling", "Output", "Chat", "Server")
    def command(settings):
        found.append(settings)

    result = CliRunner().invoke(app, shlex.split(line), env=variables, catch_exceptions=False)
    return found[0] if found else result.output


def test_a_launch_script_runs_as_it_stands(grafted, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_bytes("\ufeff{{ word }} {{ enable_thinking }}\r\n{{ messages[0].content }}".encode())
    paths = ("-m", grafted, "--chat-template-file", template, "--slot-save-path", tmp_path)
    with server(*paths, *shlex.split(LAUNCH_SCRIPT), env=os.environ | {"GGML_CUDA_BATCH_INVARIANT": "1"}) as http:
        http.headers["x-api-key"] = "k"
        assert post(http, "/apply-template", messages=[user("é")]) == {"prompt": "flag True\né"}
        reply = post(http, "/completion", prompt="a", ignore_eos=True)
        assert (reply["model"], reply["tokens_predicted"], reply["generation_settings"]["top_k"]) == ("bonsai", 24, 20)
        assert [(slot["n_ctx"], slot["speculative"]) for slot in http.get("/slots").json()] == [(2048, True)] * 2
    log = "".join(http.log)
    assert [log.count(flag) for flag in ("--prio", "--media-path", "--kv-mean-center", "--jinja", "--flash")] == [
        1,
        1,
        1,
        0,
        0,
    ]
    assert all(word in log for word in (grafted.name, "cpu", "memory: ", "listening on http://127.0.0.1:"))


def test_no_two_flags_share_a_spelling():
    spellings = [spelling for flag in foreign_flags() for spelling in flag.spellings]
    spellings += [name for key in fields(Settings) for name in (flag_of(key.name), *key.metadata["about"].aliases)]
    assert len(spellings) == len(set(spellings))


@pytest.mark.parametrize(
    ("variable", "value", "line"),
    [
        ("LLAMA_ARG_CTX_SIZE", "64", "--ctx-size 64"),
        ("LLAMA_ARG_N_PARALLEL", "3", "-np 3"),
        ("LLAMA_ARG_UBATCH", "8", "-ub 8"),
        ("LLAMA_ARG_TEMPERATURE", "0.5", "--temp 0.5"),
        ("LLAMA_ARG_THINK_BUDGET", "5", "--reasoning-budget 5"),
        ("LLAMA_ARG_SPEC_DRAFT_MODEL", "a", "-md a"),
        ("LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K", "Q4_0", "-ctkd q4_0"),
        ("LLAMA_ARG_ENDPOINT_METRICS", "1", "--metrics"),
        ("LLAMA_ARG_KV_UNIFIED", "enabled", "-kvu"),
        ("LLAMA_ARG_WEBUI", "false", "--no-ui"),
        ("LLAMA_ARG_NO_WEBUI", "1", "--no-webui"),
        ("LLAMA_ARG_REASONING", "0", "-rea off"),
        ("LLAMA_API_KEY", "a,b", "--api-key a,b"),
        (
            "LLAMA_ARG_CHAT_TEMPLATE_KWARGS",
            '{"enable_thinking": false}',
            """--chat-template-kwargs '{"enable_thinking":false}'""",
        ),
    ],
)
def test_a_variable_is_its_flag(variable, value, line):
    assert settings_of(**{variable: value}) == settings_of(line) != Settings()
    assert isinstance(settings_of(line), Settings)


def test_a_flag_beats_a_variable_which_beats_a_recipe(tmp_path):
    (tmp_path / "r.toml").write_text(
        "port = 1\nseed = 1\nmetrics = true\nwebui = false\nchat_template_kwargs = '{\"a\": 1}'"
    )
    settings = settings_of(
        f"--recipe '{tmp_path / 'r.toml'}' --port 3 --no-metrics", LLAMA_ARG_PORT="2", LLAMA_ARG_SEED="2"
    )
    assert settings == Settings(port=3, seed=2, webui=False, chat_template_kwargs={"a": 1})


def test_llama_servers_flags_set_the_backend_batch_and_window():
    assert [settings_of(f"-ngl {n}").backend for n in (0, 99, "all", -1)] == ["cpu", "auto", "auto", "auto"]
    engines = [settings_of(line).engine() for line in ("-b 64", "-b 256", "-b 600 -ub 1024")]
    assert [lay_out(read_gguf(TRUNK), each, is_gpu=False).prefill_rows for each in engines] == [64, 128, 600]
    assert [settings_of(line).ctx_size for line in ("--fit off", "--fit off -c 9", "--fit on")] == [0, 9, None]


def test_an_idle_flag_says_so_only_when_it_asks_for_something_else(caplog):
    with caplog.at_level(logging.INFO):
        settings_of("-fa on --jinja -ngld all --poll 1 -tb 2", LLAMA_ARG_FLASH_ATTN="off", LLAMA_ARG_MEDIA_PATH="a")
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "LLAMA_ARG_MEDIA_PATH",
        "--poll, --threads-batch",
    ]


@pytest.mark.parametrize(
    ("line", "variables", "message"),
    [
        ("", {"LLAMA_ARG_N_PARALLEL": "many"}, "LLAMA_ARG_N_PARALLEL"),
        ("--chat-template-kwargs '{a: 1}'", {}, "--chat-template-kwargs"),
        ("--reasoning-effort-allow low,turbo", {}, "'turbo'"),
        ("--api-key ,", {}, "--api-key"),
    ],
)
def test_a_bad_value_names_its_source(line, variables, message):
    assert message in settings_of(line, **variables)


def test_a_broken_template_file_is_refused_at_the_start(tmp_path):
    (tmp_path / "t.jinja").write_text("a\n{% if %}")
    result = ggtool("chat", "-m", TRUNK, "--chat-template-file", tmp_path / "t.jinja", expect=1)
    assert "t.jinja: line 2: not a chat template" in result.stderr


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-hf me/m:Q4_0 -hfd me/d", "-m hf:me/m:Q4_0 -md hf:me/d:latest"),
        ("-hfr me/m -hff a.gguf", "-m hf:me/m/a.gguf"),
        ("--presence_penalty -1 --alias --swa-full", "--presence-penalty -1 --alias=--swa-full"),
        ("-fa -ts 3,1 --load-mode=mmap --control-vector-layer-range 1 2 --mirostat 0 --typical 1.0 -c 9", "-c 9"),
        ("-ctk bf16 -ctv iq4_nl --spec-ngram-mod-n-max 64", "-ctv q4_0"),
        ("--spec-type ngram-simple,ngram-mod", "--spec-type ngram-mod"),
        ("-md h.gguf --spec-type draft-mtp", "--head h.gguf --spec-type draft-mtp"),
        ("--kv-unified-per-slot 64", "-kvu -c 64"),
    ],
)
def test_a_line_of_llama_servers_means_one_of_ours(theirs, ours):
    assert settings_of(theirs) == settings_of(ours) and isinstance(settings_of(ours), Settings)


@pytest.mark.parametrize("line", ["--lora a.gguf", "--mirostat 2", "--rope-scaling yarn"])
def test_a_flag_that_would_change_the_result_is_refused_by_name(line):
    with pytest.raises(GgtoolError, match=f"^{line.split()[0]}"):
        settings_of(line)


def test_flags_set_what_a_request_leaves_open(tmp_path):
    flags = (
        "--api-prefix",
        "/llm",
        "--log-file",
        tmp_path / "log",
        "--chat-template",
        "llama3",
        "-r",
        r"\n",
        "-r",
        "b",
    )
    flags += ("-l", "97+200", "-l", "98-inf", "--no-cache-prompt", "--allowed-hosts", "mine.example")
    with server("-m", TRUNK, "--backend", "cpu", "-t", 1, *flags) as http:
        http.headers["Host"] = "mine.example"
        reply = post(http, "/llm/completion", prompt="a", n_predict=2)
        assert (reply["content"], reply["generation_settings"]["stop"]) == ("aa", ["\n", "b"])
        assert post(http, "/llm/apply-template", messages=[user("a")])["prompt"].startswith("<|start_header_id|>user")
    assert (tmp_path / "log").read_text() == "".join(http.log)


def test_the_log_starts_with_the_version_and_can_have_times_and_detail():
    flags = ("-m", TRUNK, "--backend", "cpu", "-t", 1)
    plain = ggtool("run", *flags, "-p", "a", "-n", 1).stderr
    assert plain.startswith(f"ggtool {__version__} on cpu (") and "debug" not in plain
    with server(*flags, "-v", "--log-timestamps", "--api-key", "hush") as http:
        http.headers["x-api-key"] = "hush"
        post(http, "/completion", prompt="private words", n_predict=1, seed=5)
    log = "".join(http.log)
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} ", line) for line in http.log)
    assert re.search("debug: slot 0 starts a prompt .* with seed 5", log) and not re.search("hush|private", log)


def test_lists_and_objects_survive_a_tuned_recipe(tmp_path):
    settings = settings_of(r"""-l 5+1 -l 6-inf --dry-sequence-breaker '\\n' -r '\n' -j '{"type": "object"}'""")
    (tmp_path / "r.toml").write_text(recipe_text(settings, {}))
    assert settings_of(shlex.join(["--recipe", str(tmp_path / "r.toml")])) == settings
    assert (settings.dry_sequence_breaker, settings.reverse_prompt) == (["\\n"], ["\n"])
