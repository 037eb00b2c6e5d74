"""A reply's Markdown as HTML that is safe to insert: no raw HTML, no images, and links only to the web or mail."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from html import escape

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict

from ggtool.errors import RequestError
from ggtool.server.page.dialect import WEB_ADDRESS, use_dialect
from ggtool.server.page.formulas import add_formulas

MAX_SECONDS = 1  # of processor time. Two kilobytes can describe a table of 65,000 cells
_LINE_END = re.compile(r"\r\n?|\n")


@dataclass(frozen=True)
class Rendered:
    """So that a growing reply is not rendered from its start each time: the next call takes `rest` and what follows."""

    settled: str  # HTML of the blocks that no further text can change
    open: str  # HTML of the others
    rest: str  # their Markdown


class _Renderer(RendererHTML):
    def fence(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """Keep all that follows the fence on its line, which is usually a language, as the block's label."""
        label, code = escape(tokens[idx].info.strip()), escape(tokens[idx].content)
        return f'<pre data-label="{label}"><code>{code}</code></pre>\n'

    def list_item_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """Give a numbered item the number that was written, where a browser would count for itself."""
        number, mark = tokens[idx].info, tokens[idx].markup
        return f"""<li style="list-style-type:'{number}{mark} '">""" if number else "<li>"


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(re.match(WEB_ADDRESS, url))

    def normalizeLinkText(self, link: str) -> str:
        return link


def _check_time(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that never matches, and so runs before every other."""
    if time.thread_time() > state.env["deadline"]:
        raise RequestError("text", f"it takes more than the limit of {MAX_SECONDS} s to render")
    return False


@cache
def _parser() -> MarkdownIt:
    parser = _Parser("js-default", {"html": False, "breaks": True}, renderer_cls=_Renderer)
    use_dialect(parser)
    add_formulas(parser)
    parser.block.ruler.before("table", "deadline", _check_time)
    parser.inline.ruler.before("text", "deadline", _check_time)
    return parser


def render(text: str) -> Rendered:
    parser, env = _parser(), {"deadline": time.thread_time() + MAX_SECONDS}
    tokens = parser.parse(text, env)
    line_starts = [0, *(end.end() for end in _LINE_END.finditer(text))]
    # A block has certainly begun once two of its lines are whole: the second is what makes a table.
    n_settled, first_open_line = 0, 0
    for index, token in enumerate(tokens):
        if token.level == 0 and token.map and token.map[0] + 2 < len(line_starts):
            n_settled, first_open_line = index, token.map[0]
    settled, still_open = (
        parser.renderer.render(part, parser.options, env) for part in (tokens[:n_settled], tokens[n_settled:])
    )
    return Rendered(settled, still_open, text[line_starts[first_open_line] :])
