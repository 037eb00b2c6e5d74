"""What a reply's matcher sends to its worker, which here answers in this process."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from support.chats import allowed
from support.files import TRUNK

from ggtool.engine.request import MaskPendingError
from ggtool.formats.gguf_read import read_gguf
from ggtool.server.pool import matcher
from ggtool.text.grammars.gbnf import gbnf_grammar
from ggtool.text.grammars.token_masks import TokenMasks
from ggtool.text.tokenizer import Tokenizer

A, B, DIGITS = 97, 98, set(range(48, 58))


@pytest.fixture
def followed():
    """A function that asks until the masks are there, and the worker's tasks: the grammar, tokens and draft of each."""
    tokenizer, tasks = Tokenizer(read_gguf(TRUNK, header_only=True).metadata), []
    model = SimpleNamespace(masks=TokenMasks(tokenizer, 512))

    def submit(field, work, new, tokens, draft):
        tasks.append((new is not None, tokens, draft))
        (future := Future()).set_result(work(model, new, tokens, draft))
        return future

    grammar = gbnf_grammar("grammar", 'root ::= "a" [0-9]{40} "b"', tokenizer, 512)
    own = matcher.WorkerMatcher([SimpleNamespace(submit=submit)], grammar)

    def ask(tokens, draft):
        try:
            return own.masks(tokens, draft)
        except MaskPendingError:
            return ask(tokens, draft)

    return ask, tasks


def test_one_task_brings_a_rounds_masks_and_carries_only_what_is_new(followed):
    ask, tasks = followed
    assert list(map(allowed, ask([], [A, 49, B]))) == [{A}, DIGITS, DIGITS]
    masks = ask([A, 49, 50], [51, 52])
    assert list(map(allowed, masks)) == [DIGITS] * 3 and masks[0] is masks[2]
    assert len(ask([A, 49, 50], [51])) == 2
    assert tasks == [(True, [], [A, 49, B]), (False, [A, 49, 50], [51, 52])]


def test_a_worker_that_was_replaced_is_sent_the_whole_reply_again(followed):
    ask, tasks = followed
    ask([A], [])
    matcher._followed.clear()
    assert allowed(*ask([A, *[49] * 40], [])) == {B}
    assert tasks[-1] == (True, [A, *[49] * 40], [])
