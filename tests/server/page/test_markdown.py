"""The chat page's Markdown and formulas."""

import random
import re
from collections import Counter
from html import escape
from html.parser import HTMLParser

import pytest

from ggtool.errors import RequestError
from ggtool.server.page import formulas, markdown
from ggtool.server.page.markdown import render

# What models write as text, with no thought of escaping it.
AS_WRITTEN = [
    *("2*3*4 = 12", "a*b*c", "x**2 + y**2", "(a+b)*(c+d)*(e+f)", "长*宽*高", "*ptr = a*b", "A* and B*", "~5 or ~6"),
    *("__init__.py", '__name__ == "__main__"', "snake_case_name", "The ___ is ___", "f(*args, **kwargs)"),
    *("*.py and lib/*.js", "**/node_modules/**", "COUNT(*), SUM(*)", "/* a */ b /* c */", "-*- coding -*-", '"*" "*"'),
    *(r"C:\Users\me\.cache", r"\\server\share\_old", r"C:\*.txt", "C:\\dir\\", r"\d+\.\d+", r"'a\|b'", r"¯\_(ツ)_/¯"),
    *("$5 and $10", "$5-$10", "$5 or 6$", "5 $ and 10 $", "$HOME/$USER", "${a}${b}", "$ ls $PWD", r"\[1\]"),
    *("&lt; &amp; &#106;", "handlers[name]()", "[](https://a.example)", "[1]: https://a.example", ">= 5", ">>> x"),
    *("[a](JavaScript:b)", "[c](/slots)", "![d](data:image/png;e)", "<script>alert(1)</script>", "<b>é</b>"),
    *("1986. A good year", "42.", "#"),
]
MARKS = [
    *("\n", "\n", "\n\n", "\r\n", "\r", "\u2028", " ", " ", "    ", "a", "word", "7", "é"),
    *("# ", "#", "- ", "+ ", "1.", "3) ", "> ", "> " * 60, "- " * 60, "```", "~~~", "===", "---", "="),
    *("*", "**", " *", "_", "~~", "`", "\\", "a|b\n", "|", "\n:-|-:\n", "![", "[", "](", "]", ")", '"', "'", "<", ">"),
    *("$", "$$", "\\(", "\\)", "\\[", "\\]", "\\\\", "\\text{", "}", "&", "&#106;", "%"),
    *("<script>", "<img src=x onerror=y>", "javascript:x", "//a.example", "](https://a.example)"),
]
# Each element that may appear, and the characters that its syntax may take.
SYNTAX = {
    **dict.fromkeys(("p", "br", "ol", "thead", "tbody", "tr", "th", "td", "span"), ""),
    **{f"h{level}": "#=-" for level in range(1, 7)},
    "ul": "",
    "li": "-+*",
    "blockquote": ">",
    "hr": "-*_",
    "pre": "`~",
    "code": "`",
    "table": "|:-\\",
    "a": "[]()<>",
    "em": "",
    "strong": "",
    "s": "",
}
EMPHASIS_MARKS = {"em": 2, "strong": 4, "s": 4}
MATHML = {
    *("math", "mi", "mn", "mo", "mtext", "mspace", "mrow", "mfrac", "msqrt", "mroot", "mpadded", "menclose"),
    *("msub", "msup", "msubsup", "munder", "mover", "munderover", "mmultiscripts", "mprescripts"),
    *("mtable", "mtr", "mtd"),
}
STYLES = r"text-align:(left|center|right)|list-style-type:'(?P<number>\d+[.)]) '"


def html_of(text):
    rendered = render(text)
    return rendered.settled + rendered.open


class Shown(HTMLParser):
    """What a reader gets of a reply, in order. It fails on any markup that the renderer did not choose itself.

    A formula counts as its source, and what is typeset of it goes to `typeset`.
    """

    def __init__(self, reply):
        super().__init__()
        self.text, self.typeset, self.tags, self._addresses, self._is_in_formula = "", "", Counter(), [], False
        self.feed(html_of(reply))

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1
        attrs, self._is_in_formula = dict(attrs), self._is_in_formula or tag == "math"
        if self._is_in_formula:
            assert tag in MATHML and not any(name.startswith("on") or name in ("href", "id") for name in attrs)
            return
        assert tag in SYNTAX and attrs.keys() <= {"href", "title", "class", "style", "start", "data-label"}
        assert attrs.get("class") in (None, "formula", "latex")
        if "style" in attrs:
            self.text += re.fullmatch(STYLES, attrs["style"])["number"] or ""
        if tag == "a":
            assert attrs["href"].startswith("https://")
            self._addresses.append(attrs["href"])
        else:
            self.text += attrs.get("data-label") or attrs.get("title") or ""

    def handle_endtag(self, tag):
        self._is_in_formula &= tag != "math"
        self.text += self._addresses.pop() if tag == "a" else ""

    def handle_data(self, data):
        if self._is_in_formula:
            self.typeset += data
        else:
            self.text += data


def visible(text):
    return "".join(text.split())


def soups(count):
    rng = random.Random(0)
    return ["".join(rng.choices(MARKS, k=rng.randint(3, 30))) for _ in range(count)]


def test_rendering_drops_only_the_syntax_of_what_it_made_and_no_text_becomes_markup():
    made = Counter()
    for reply in soups(1200):
        shown = Shown(reply)
        characters = iter(reply)
        assert all(character in characters for character in visible(shown.text)), reply
        dropped = Counter(visible(reply)) - Counter(shown.text)
        dropped -= Counter({"\\": len(re.findall(r"\\[*_`$#]", reply))})
        syntax = "".join(SYNTAX.get(tag, "") for tag in shown.tags)
        rest = [character for character in dropped.elements() if character not in syntax]
        assert set(rest) <= set("*_~"), reply
        assert len(rest) <= sum(n_marks * shown.tags[tag] for tag, n_marks in EMPHASIS_MARKS.items()), reply
        made += shown.tags
    assert made.keys() >= {"em", "strong", "a", "table", "pre", "code", "ol", "ul", "blockquote", "h1", "hr", "math"}


def test_what_a_model_means_as_text_stays_whole_in_any_syntax_at_any_depth():
    rng = random.Random(0)
    spans = ["{}", "**see {} here**", "*see {} here*", "~~see {} here~~", "`{}`"]
    blocks = ["{}", "## see {} here", "x|y\n-|-\n1|see {}", "x|y\n-|-\n1|2|3|see {}", "```\n{}\n```", "```py {}"]
    for text in AS_WRITTEN * 3:
        block = rng.choice(blocks)
        # Emphasis cannot tell its own marks from those of its text, and a table takes `\|` for a bar.
        span = rng.choice(spans[:1] if "*" in text or "`" in block else spans)
        lines = ("{}" if "\\|" in text else block).format(span.format(text)).split("\n")
        for mark in rng.choices(["> ", "- ", "1. "], k=rng.choice([0, 1, 3, 20, 150])):
            lines = [mark + lines[0], *((mark if mark == "> " else " " * len(mark)) + line for line in lines[1:])]
        reply = "\n".join(["First", "", *lines, "", "Last"])
        assert re.fullmatch(f"First.*{re.escape(text)}.*Last\n", Shown(reply).text, re.DOTALL), reply


def test_a_reply_that_comes_in_pieces_ends_as_the_whole_would():
    for reply in soups(80):
        settled, rest = "", ""
        for piece in re.findall(r"(?:> |- )+|[^\r\n]{1,3}|[\r\n]", reply):
            rendered = render(rest + piece)
            settled, rest = settled + rendered.settled, rendered.rest
        assert settled + rendered.open == html_of(reply), reply


def test_only_the_last_block_is_rendered_again():
    rendered = render("# One\n\nTwo\n\n```\nthree\n\nfour")
    assert (rendered.settled, rendered.rest) == ("<h1>One</h1>\n<p>Two</p>\n", "```\nthree\n\nfour")


def test_what_a_model_means_as_text_is_a_plain_paragraph():
    for text in AS_WRITTEN:
        assert html_of(text) == f"<p>{escape(text).replace('&#x27;', chr(39))}</p>\n"


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("*a*, _b_ (**c**) ~~d~~", "<em>a</em>, <em>b</em> (<strong>c</strong>) <s>d</s>"),
        ("***a*** **b *c***", "<em><strong>a</strong></em> <strong>b <em>c</em></strong>"),
        ("**S**pecific **2*3*4**", "<strong>S</strong>pecific <strong>2*3*4</strong>"),
        ("请**注意：**这是", "请<strong>注意：</strong>这是"),
        ("**C:\\dir\\**", "<strong>C:\\dir\\</strong>"),
        (r"\*a\* snake\_case \$5", "*a* snake_case $5"),
        ("a \\\nb\n=\nc", "a \\<br>\nb<br>\n=<br>\nc"),
        ('![<b>"](https://a.example/?q=1&r)', '!<a href="https://a.example/?q=1&amp;r">&lt;b&gt;&quot;</a>'),
        ("<https://a.example/%41>", '<a href="https://a.example/%41">https://a.example/%41</a>'),
    ],
)
def test_real_syntax_is_formatted(text, html):
    assert html_of(text) == f"<p>{html}</p>\n"


def test_a_table_keeps_the_bars_of_code_and_formulas_and_cells_that_are_too_many():
    html = html_of("a|b\n-|-\n`x|y`|$P(A|B)$\n$\\|v\\|$|c\\|d\n$5|$6|7")
    cells = [re.sub("<.*?>", "", cell) for cell in re.findall("<td>(.*)</td>", html)]
    assert cells == ["x|y", "P(A|B)", "‖v‖", "c|d", "$5", "$6|7"]


def test_a_list_keeps_its_numbers():
    assert Shown("1. a\n1. b\n07. c\n\n3) d").text.split() == ["1.a", "1.b", "07.c", "3)d"]


@pytest.mark.parametrize(
    ("text", "typeset", "n_rows"),
    [
        (r"\( A \)", "A", 0),
        ("$x^*$ and $y^*$", "x∗y∗", 0),
        ("$ a_1 + b_1 $", "a1+b1", 0),
        ("It costs $5, so $n = 2$.", "n=2", 0),
        (r"$$\boxed{\frac{1}{2} \times 50% x}$$", "12×50%x", 0),
        (r"$\text{max_len, R&D, #1}$", "max_len,R&D,#1", 0),
        (r"\[ a \\ b \]", "ab", 2),
        (r"\[ a &= b \\[4pt] &= c \tag{1} \]", "a=b=c(1)", 2),
        ("Thus:\n$$\na\n- b\n=\nc\n$$\nDone", "a−b=c", 0),
        ("1. Thus \\[\n   a\n   + b\n   \\]", "a+b", 0),
        ("\\begin{align}\na &= b \\\\\n- c &= d\n\\end{align}", "a=b−c=d", 2),
        (r"\[ \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} \]", "(1234)", 2),
        (r"\(\text{<img src=x onerror=y>} < b\)", "<imgsrc=xonerror=y><b", 0),
    ],
)
def test_a_formula_is_typeset(text, typeset, n_rows):
    shown = Shown(text)
    assert (visible(shown.typeset), shown.tags["mtr"]) == (typeset, n_rows)


@pytest.mark.parametrize(
    "latex",
    [
        r"\unknown{a}*b* \\ <b>",
        r"\href{javascript:x}{a}",
        r"\eqref{a}",
        r"\def\a{{\a}}\a",
        "{" * (formulas.MAX_LEVELS + 1) + "x" + "}" * (formulas.MAX_LEVELS + 1),
        "{" * 30_000,
    ],
    ids=lambda latex: latex[:10],
)
def test_a_formula_that_cannot_be_typeset_stays_as_written(latex):
    shown = Shown(rf"\( {latex} \)")
    assert (shown.text, shown.tags) == (rf"\( {latex} \)" + "\n", {"p": 1, "span": 1})


def test_the_server_has_stack_enough_for_the_deepest_formula(http):
    latex = "{" * formulas.MAX_LEVELS + "x" + "}" * formulas.MAX_LEVELS
    assert "<math" in http.post("/markdown", content=rf"\( {latex} \)").json()["open"]


@pytest.mark.parametrize("opener", ["\\(", "\\[", "\\\\[", "\\$$", "\\begin{cases}"])
def test_a_search_for_formulas_ends_though_none_is_closed(opener):
    """The limit of time cannot interrupt a search, which at this size would take minutes if it were quadratic."""
    assert not formulas.FORMULA.search(f"{opener} " * 100_000)


def test_rendering_stops_at_its_limit(monkeypatch):
    monkeypatch.setattr(markdown, "MAX_SECONDS", -1)
    with pytest.raises(RequestError, match="to render"):
        render("a")
