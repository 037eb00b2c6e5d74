"""The set-ups in docs/clients.md tell each client what the server can do."""

import json
import re
from pathlib import Path

from ggtool.recipe.files import load_recipe

PAGE = (Path(__file__).parents[2] / "docs/clients.md").read_text("utf-8")


def test_opencode_and_aider_are_told_the_recipes_window_and_that_images_are_read():
    recipe, alias = re.search(r"ggtool serve .*--recipe (\S+) --vision --alias (\S+)", PAGE).groups()
    opencode, aider = map(json.loads, re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL))
    opencode, aider = opencode["provider"]["ggtool"]["models"][alias], aider[f"openai/{alias}"]
    assert opencode["limit"]["context"] == aider["max_input_tokens"] == load_recipe(recipe).settings["ctx_size"]
    assert "image" in opencode["modalities"]["input"] and aider["supports_vision"]
