"""Where a reply's Markdown departs from CommonMark, so that what a model means as text is shown as it was written.

CommonMark expects an author who escapes. Models do not, so it would show `2*3*4` as "234", and `C:\\me\\.cache`
without a backslash. Here a mark is syntax only where it can hardly be anything else.
"""

import re
import unicodedata
from functools import partial
from itertools import groupby

from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.parser_inline import RuleFuncInlineType
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

from ggtool.server.page.formulas import FORMULA

MAX_LEVEL = 32  # of blocks in blocks, where a list counts twice. The parser would drop all that lies deeper than 100
WEB_ADDRESS = r"(?i:https?://|mailto:)"

_BEFORE_OPENER = " ([{\"'“‘„«¿¡—–-:,|*_~"
# As in `__init__`, `**/*.py`, the `*/` that ends a comment, `"*"` and `-*-`.
_PLAIN_MARKS = re.compile(r"""__|\*+/(?:\S*/)?\*|\*/(?!\S)|(?<=(["'-]))[*_~]+\1""")
_EXTENSION = re.compile(r"\.[a-zA-Z0-9]")
_ESCAPE = re.compile(r"\\[*_`$#]")
_SIGN_OF_PATH = re.compile(r"\\[^*_`$#]|(?<![a-zA-Z])[a-zA-Z]:\\|¯\\")  # or of a regular expression, or a shrug
_WORD_REST = re.compile(r"\S*")
_LINK_TARGET = re.compile(rf"\]\(\s*<?{WEB_ADDRESS}")
# A mark with nothing after it, a year or a larger number, Python's prompt, and `>=` or the like.
_PLAIN_LINE = re.compile(r"(#+|[-+*]|\d+[.)])[ \t]*$|\d{4,}[.)]|>>>|>+[^>\s]")
_CODE_OR_FORMULA = re.compile(rf"(?<!`)`++[^`]++`+|{FORMULA.pattern}", FORMULA.flags)
_FORMULA_OR_ESCAPED_BAR = re.compile(rf"{FORMULA.pattern}|\\\|", FORMULA.flags)


def _is_wide(character: str) -> bool:
    """Whether it is an emoji, or of a script that puts no spaces between words."""
    return unicodedata.east_asian_width(character) in "WF"


def _can_open_and_close(text: str, start: int, end: int) -> tuple[bool, bool]:
    """Say what the run of `*`, `_` or `~` at `text[start:end]` may do."""
    if _PLAIN_MARKS.match(text, start):
        return False, False
    before, after = (each if each.strip() else " " for each in (text[start - 1 : start], text[end : end + 1]))
    is_double = end - start > 1
    starts_word = before in _BEFORE_OPENER or (_is_wide(before) and (is_double or not before.isalnum()))
    # Bold may end inside a word, as in "**S**pecific".
    ends_word = not (after.isalnum() or _EXTENSION.match(text, end)) or (is_double and after.isalpha())
    return starts_word and after not in " )]},;", ends_word and before not in " ([{"


def _at_edges_of_words(rule: RuleFuncInlineType, state: StateInline, silent: bool) -> bool:
    """Run the parser's rule for emphasis or strikethrough, and overrule what it lets the marks do."""
    start, n_earlier = state.pos, len(state.delimiters)
    if not rule(state, silent):
        return False
    abilities = _can_open_and_close(state.src, start, state.pos)
    for delimiter in state.delimiters[n_earlier:]:
        delimiter.open, delimiter.close = abilities
    return True


def _escape(state: StateInline, silent: bool) -> bool:
    """Take a backslash as an escape only before a mark that needs one, in a word that is not a path."""
    if not _ESCAPE.match(state.src, state.pos, state.posMax):
        return False
    start = max(state.src.rfind(space, 0, state.pos) for space in " \n") + 1
    word = _WORD_REST.match(state.src, start)
    return not (word and _SIGN_OF_PATH.search(word[0])) and rules_inline.escape(state, silent)


def _link(state: StateInline, silent: bool) -> bool:
    """Take only a link that has a label and leads to the web, and so not `handlers[name]()`."""
    if state.src[state.pos] != "[":
        return False
    end = state.md.helpers.parseLinkLabel(state, state.pos, True)
    has_label = end > 0 and bool(state.src[state.pos + 1 : end].strip())
    return has_label and bool(_LINK_TARGET.match(state.src, end)) and rules_inline.link(state, silent)


def _plain_line(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Start a paragraph at a line that only looks like a list, a quotation or a heading, or that lies too deep."""
    is_plain = _PLAIN_LINE.match(state.src, state.bMarks[start] + state.tShift[start], state.eMarks[start])
    return bool(is_plain or state.level >= MAX_LEVEL) and rules_block.paragraph(state, start, end, silent)


def _underlined_heading(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Take only an underline of three marks or more, and so not the `=` between two sides of an equation."""
    if not rules_block.lheading(state, start, end, silent):
        return False
    if len(state.getLines(state.line - 1, state.line, 0, False).strip()) >= 3:
        return True
    del state.tokens[-3:]
    state.line = start
    return False


def _cells(row: str, n_columns: int) -> list[str]:
    """Split a table's row. If it has too many bars, those in code and formulas are text, and then the last ones."""
    row = re.sub(r"^\||(?<!\\)\|$", "", row.strip())
    bars = [bar.start() for bar in re.finditer(r"(?<!\\)\|", row)]
    if len(bars) >= n_columns:
        masked = _CODE_OR_FORMULA.sub(lambda span: " " * len(span[0]), row)
        bars = [bar for bar in bars if masked[bar] == "|"][: n_columns - 1]
    cells = [row[start + 1 : end].strip() for start, end in zip([-1, *bars], [*bars, len(row)], strict=True)]
    # In a formula `\|` is a double bar, and elsewhere it is an escaped one.
    return [_FORMULA_OR_ESCAPED_BAR.sub(lambda found: found[0] if found.lastgroup else "|", cell) for cell in cells]


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Run the parser's rule, and fill the cells again, since it drops those of a row that has too many."""
    n_earlier = len(state.tokens)
    if not rules_block.table(state, start, end, silent):
        return False
    contents = (token for token in state.tokens[n_earlier:] if token.type == "inline")
    for lines, group in groupby(contents, lambda token: token.map):
        assert lines
        tokens, row = list(group), state.src[state.bMarks[lines[0]] + state.tShift[lines[0]] : state.eMarks[lines[0]]]
        cells = _cells(row, len(tokens))
        for token, cell in zip(tokens, cells + [""] * len(tokens), strict=False):
            token.content = cell
    return True


def use_dialect(parser: MarkdownIt) -> None:
    # Fetching an image would tell its host whatever the model had put in the address, so `![a](b)` is "!" and a link.
    # The definition of a reference would change blocks that have settled.
    parser.disable(["entity", "image", "reference"])
    inline, block = parser.inline.ruler, parser.block.ruler
    inline.at("emphasis", partial(_at_edges_of_words, rules_inline.emphasis.tokenize))
    inline.at("strikethrough", partial(_at_edges_of_words, rules_inline.strikethrough.tokenize))
    inline.at("escape", _escape)
    inline.at("link", _link)
    block.at("table", _table, {"alt": ["paragraph"]})
    block.at("lheading", _underlined_heading)
    block.before("blockquote", "plain_line", _plain_line)
