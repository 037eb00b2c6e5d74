"""Each text input reads like the clean file, or is refused with the cause, however it was saved."""

import pytest

from ggtool.cli.chat import _user_lines
from ggtool.cli.draft_bench import read_prompts
from ggtool.errors import GgtoolError
from ggtool.formats.typed_text import read_typed_file
from ggtool.recipe.files import load_recipe
from ggtool.recipe.schema import Settings
from ggtool.server.http.guard import api_keys
from ggtool.training.prompt_files import read_conversations

LINES = ['alias = "one"', "port = 2"]
TEXT = "".join(f"{line}\n" for line in LINES)


def piped_chat(path):
    with pytest.MonkeyPatch.context() as patch, path.open(encoding="utf-8") as file:
        patch.setattr("sys.stdin", file)
        return list(_user_lines())


READERS = {
    "training prompts": (lambda path: [messages[0]["content"] for messages in read_conversations([path])], LINES),
    "bench prompts": (lambda path: read_prompts([path])[str(path)], TEXT),
    "piped chat": (piped_chat, LINES),
    "eval text": (lambda path: read_typed_file(path, max_characters=-1), TEXT),
    "recipe": (lambda path: load_recipe(str(path)).settings, {"alias": "one", "port": 2}),
    "keys": (lambda path: api_keys(Settings(api_key_file=str(path))), LINES),
}


@pytest.mark.parametrize("reader", READERS)
def test_marks_and_line_ends_change_nothing_and_utf_16_is_named(tmp_path, reader):
    (read, expected), path = READERS[reader], tmp_path / "input.txt"
    for encoding in ("utf-8", "utf-8-sig"):
        for line_end in ("\n", "\r\n", "\r"):
            path.write_text(TEXT, encoding, newline=line_end)
            assert read(path) == expected
    for encoding in ("utf-16", "utf-16-le", "utf-16-be"):
        path.write_text(TEXT, encoding)
        with pytest.raises(GgtoolError, match="save it as UTF-8, and not as UTF-16"):
            read(path)
