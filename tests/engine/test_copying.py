"""The index of a job's history finds what a plain search finds."""

import random

import pytest

from ggtool.engine.drafting.copying import _History


def search(tokens, min_match):
    def length(source):
        return next((n for n in range(min(source, 64)) if tokens[source - 1 - n] != tokens[-1 - n]), min(source, 64))

    n_matched, source = max(((length(source), source) for source in range(1, len(tokens))), default=(0, 0))
    return (source, n_matched) if n_matched >= min_match else (0, 0)


@pytest.mark.parametrize("n_key_tokens", [1, 2])
@pytest.mark.parametrize("n_prompt", [1, 2, 90])
@pytest.mark.parametrize("alphabet", [[7], [0, 1, 248_319], range(30)], ids=["one token", "three", "thirty"])
def test_the_longest_match_is_found_and_of_those_the_latest(n_key_tokens, n_prompt, alphabet):
    tokens = random.Random(n_prompt).choices(alphabet, k=160)
    history = _History(tokens[:n_prompt], len(tokens), n_key_tokens)
    for length in range(n_prompt, len(tokens)):
        assert history.find_longest_match() == search(tokens[:length], n_key_tokens)
        history.append(tokens[length])
