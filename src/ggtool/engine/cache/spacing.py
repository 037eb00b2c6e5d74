"""Decides where a sequence gets checkpoints, and which it gives up first."""

from collections.abc import Collection, Sequence

NEAR = 16  # reading this many tokens again costs less than keeping a checkpoint
_BEFORE_END = (256, 1024, 4096)
_BEFORE_SCORED_END = (32, *_BEFORE_END)
_INTERVAL = 8192


def checkpoint_lengths(
    prompt: Sequence[int],
    start: int,
    existing: Sequence[int],
    end_ids: Collection[int],
    parting: int = 0,
    is_scored: bool = False,
) -> list[int]:
    """Return the lengths that get a checkpoint, in a prompt that is read from `start` on.

    The next turn often differs from this one right after the last end of turn, where a template
    opens the reply, and an edit after the one before. The first ends a system prompt that other
    conversations share. The last token is always read again, for its logits. `parting` is where the
    prompt leaves another conversation, as the next one probably will too.

    A scored prompt is often a question and one of several short answers. The next answer's first
    token is scored by the logits of the token before it, so that one is read again too.
    """
    end = len(prompt) - (2 if is_scored else 1)
    turns = [index + 1 for index in range(start, end) if prompt[index] in end_ids]
    wanted = [(length, NEAR) for length in (*turns[-1:], end, *turns[-2:-1], *turns[:1], parting)]
    wanted += [(end - distance, distance // 4) for distance in (_BEFORE_SCORED_END if is_scored else _BEFORE_END)]
    wanted += [(length, _INTERVAL // 4) for length in range(_INTERVAL, end, _INTERVAL)]
    lengths: list[int] = []
    for length, gap in wanted:
        if length > start and not any(0 <= length - other < gap for other in (0, *existing, *lengths)):
            lengths.append(length)
    return sorted(lengths)


def least_useful(lengths: Sequence[int]) -> int:
    """Return the index of the checkpoint that leaves the smallest gap for its distance from the end, not the last."""
    edges = [0, *lengths]
    gaps = [(edges[i + 2] - edges[i]) / (edges[-1] - edges[i + 1] + NEAR) for i in range(len(lengths) - 1)]
    return gaps.index(min(gaps)) if gaps else 0
