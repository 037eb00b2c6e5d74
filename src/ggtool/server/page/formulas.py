"""Finds the LaTeX formulas in a reply, and typesets them as MathML, which browsers draw themselves."""

import re
from contextlib import suppress
from html import escape

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from math_core import LatexError, LatexToMathML

# The library recurses, with up to 2 KB of stack for a level, and an overflow would end the server.
MAX_CHARACTERS, MAX_LEVELS = 4000, 800
_MAY_NEST = re.compile(r"[\\{(\[]")
# A definition could nest without bound, and a reference would be a link.
_REFUSED = re.compile(r"\\(?:[gex]?def|let|[a-z]*command|(?:eq)?ref)(?![a-zA-Z])")

_STEP = r"(?:\\.|[^\\`])"
_NAME = r"(?:align|aligned|equation|gather|gathered|multline|cases|array|[pbBvV]?matrix)\*?"
# No formula runs past another opener of its kind, so that a search takes linear time.
FORMULA = re.compile(
    rf"""(?<!\\) (?:
      \\\( (?P<inline> (?:(?!\\\(){_STEP})+? ) \\\)
    | \\\[ (?P<display> (?:(?!\\\[){_STEP})+? ) \\\]
    | (?<!\$) \$\$ (?!\$) (?P<dollars> {_STEP}+? ) \$\$
    | (?P<environment> \\begin(?P<name>\{{{_NAME}\}}) (?:(?!\\begin(?P=name)){_STEP})+? \\end(?P=name) )
    # A price or a shell variable has a word or a digit against one of its dollar signs.
    | (?<![a-zA-Z0-9$]) \$ (?P<dollar> (?:\\.|[^\\`$\n])++ ) \$ (?![a-zA-Z0-9({{$])
    )""",
    re.VERBOSE | re.DOTALL,
)
_SIGN_OF_LATEX = re.compile(r"[\\^_=]")
_SIGN_OF_PROSE = re.compile(r"[^\W\d]{2} +\w|\w +[^\W\d]{2}|\*\*|^\W+$")
# A line that starts or ends with the start of a displayed formula.
_OPENER = re.compile(rf"^(\$\$|\\\[|\\begin\{{{_NAME}\}})|(?<!\\)(\$\$|\\\[)\s*$")

# Models write these where LaTeX would not take them, or would number lines that nobody refers to.
_STAND_INS = {"align": "aligned", "split": "aligned", "equation": "gathered", "gather": "gathered"}
_INSIDE_ENVIRONMENTS = re.compile(r"\\begin.*\\end", re.DOTALL)
_NEEDS_STAND_IN = re.compile(rf"(\\begin|\\end)\{{({'|'.join(_STAND_INS)})\*?\}}")
_LINE_END_OR_PERCENT = re.compile(r"(\\\\)(?:\[[\d.]+[a-z]{2}\])?|\\?%")
_TEXT = re.compile(r"\\text[a-z]*\{[^{}]*\}")
_MACROS = {
    "mbox": r"\text{#1}",
    "substack": r"\begin{subarray}{c}#1\end{subarray}",
    "tag": r"\qquad\text{(#1)}",
    "vec": r"\overset{\scriptscriptstyle\rightarrow}{#1}",  # Chromium draws the accent beside its letter
}
_CONVERTER = LatexToMathML(macros=_MACROS, allow_unreliable_rendering=True, fancy_error=False)


def _mathml(latex: str, is_displayed: bool) -> str | None:
    """Return None for what cannot be typeset whole."""
    if len(latex) > MAX_CHARACTERS or len(_MAY_NEST.findall(latex)) > MAX_LEVELS or _REFUSED.search(latex):
        return None
    latex = _NEEDS_STAND_IN.sub(lambda found: f"{found[1]}{{{_STAND_INS[found[2]]}}}", latex)
    latex = _LINE_END_OR_PERCENT.sub(lambda found: found[1] or r"\%", latex)  # a comment would hide the line's rest
    latex = _TEXT.sub(lambda found: re.sub(r"(?<!\\)(?=[_&#])", r"\\", found[0]), latex)  # as in `\text{max_len}`
    # Outside an environment the library ignores the end of a line, and refuses `&`.
    forms = [rf"\begin{{{name}}}{latex}\end{{{name}}}" for name in ("gathered", "aligned")]
    for form in forms if r"\\" in _INSIDE_ENVIRONMENTS.sub("", latex) else [latex, forms[1]]:
        with suppress(LatexError):
            return _CONVERTER.convert_with_local_state(form, displaystyle=is_displayed)
    return None


def _is_meant_as_formula(found: re.Match[str]) -> bool:
    """Tell `$x$` from "$5 or 6$", and `\\[ x \\]` from the escaped brackets of `\\[1\\]`."""
    if body := found["dollar"]:
        is_padded_evenly = body[0].isspace() == body[-1].isspace()
        return is_padded_evenly and bool(_SIGN_OF_LATEX.search(body) or not _SIGN_OF_PROSE.search(body))
    body = found["display"]
    return not body or body[0].isspace() or bool(_SIGN_OF_LATEX.search(body))


def _formula(state: StateInline, silent: bool) -> bool:
    found = FORMULA.match(state.src, state.pos, state.posMax)
    if not found or not _is_meant_as_formula(found):
        return False
    if not silent:
        is_displayed, source = found.lastgroup not in ("inline", "dollar"), escape(found[0])
        mathml = _mathml(found[found.lastgroup or 0], is_displayed)
        html = f'<span class="formula" title="{source}">{mathml}</span>'
        state.push("html_inline", "", 0).content = html if mathml else f'<span class="latex">{source}</span>'
    state.pos = found.end()
    return True


def _formula_lines(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Keep the lines of a displayed formula in one paragraph, though one of them may look like a list or a heading."""

    def line(index: int) -> str:
        return state.src[state.bMarks[index] + state.tShift[index] : state.eMarks[index]]

    if state.is_code_block(start) or not (found := _OPENER.search(FORMULA.sub("x", line(start)))):
        return False
    if silent:
        return True
    closer = (found[1] or found[2]).replace("[", "]").replace("begin", "end")
    after = start + 1
    while after < end and line(after) and not line(after).startswith("```"):
        after += 1
        if closer in line(after - 1):
            break
    state.push("paragraph_open", "p", 1).map = [start, after]
    inline = state.push("inline", "", 0)
    inline.content, inline.children = "\n".join(map(line, range(start, after))), []
    state.push("paragraph_close", "p", -1)
    state.line = after
    return True


def add_formulas(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "formula", _formula)
    parser.block.ruler.before("lheading", "formula_lines", _formula_lines, {"alt": ["paragraph"]})
