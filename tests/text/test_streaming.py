"""However generated text is cut into pieces, what comes out is the same."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggtool.text.reasoning import ThoughtSplitter
from ggtool.text.stream import LineLimits, TextStream

cuts = st.lists(st.integers(0, 40), max_size=20)


def pieces(whole, cuts):
    return [whole[start:end] for start, end in pairwise([0, *sorted(cuts), None])]


@given(st.text("aé🙂b", max_size=12), st.text("aé🙂b", min_size=1, max_size=3), cuts)
def test_text_ends_before_its_stop_string(text, stop, cuts):
    stream, sent = TextStream([stop, ""]), ""
    for piece in pieces(text.encode(), cuts):
        sent += stream.push(piece)
        if stream.stop_found:
            break
    else:
        sent += stream.push(b"", is_last=True)
    assert (sent, stream.stop_found) == (text.partition(stop)[0], stop if stop in text else None)


@given(cuts)
def test_a_stop_string_does_not_count_in_a_thought(cuts):
    stream, sent = TextStream(["\n"], stop_after="</think>"), ""
    for piece in pieces(b"a\nb</think>\n\nc d\ne", cuts):
        sent += "" if stream.stop_found else stream.push(piece)
    assert (sent, stream.stop_found) == ("a\nb</think>\n\nc d", "\n")


def test_a_character_cut_by_the_end_becomes_a_replacement():
    stream = TextStream()
    assert [stream.push(b"a\xc3"), stream.push(b"", is_last=True)] == ["a", "\ufffd"]


@pytest.mark.parametrize(
    ("starts_in_thought", "text", "expected"),
    [
        (True, "a <b\n</think>\n\n c </think> ", ("a <b", "c </think> ")),
        (True, "\ncut short </thi", ("cut short </thi", "")),
        (False, "\n<think>\na\n\nb\n</think>\n\nc", ("a\n\nb", "c")),
        (False, " <thin air <think>", ("", " <thin air <think>")),
        (False, "<thi", ("", "<thi")),
    ],
)
@given(cuts=cuts)
def test_thought_and_answer_are_split(starts_in_thought, text, expected, cuts):
    splitter = ThoughtSplitter(starts_in_thought)
    parts = [*map(splitter.push, pieces(text, cuts)), splitter.push("", is_last=True)]
    assert tuple(map("".join, zip(*parts, strict=True))) == expected


@pytest.mark.parametrize(
    ("text", "seconds", "kept"),
    [
        ("a\n  b\n \tc\n d", 1, "a\n  b\n \tc\n "),
        ("a\n  b\n\n  c", 1, "a\n  b\n"),
        ("a\n  b\n ", 1, "a\n  b\n "),
        ("a b\n  c", 3, "a b\n"),
    ],
)
@given(cuts=cuts)
def test_code_ends_where_it_leaves_its_block_or_with_the_line_on_which_time_is_up(text, seconds, kept, cuts):
    limits = LineLimits(min_indent=2, max_seconds=2)
    sent = "".join(limits.cut(piece, seconds) for piece in pieces(text, cuts) if not limits.is_reached)
    assert (sent, limits.is_reached) == (kept, kept != text)
