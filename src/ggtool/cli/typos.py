"""Find a flag that a command lacks, and say which one was probably meant."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

# A dash and several letters count as one flag. Otherwise `-port 80` would be read as `-p ort`, and a model named 80.
_FLAG = re.compile(r"--[^=]+(?==|$)|-[A-Za-z][A-Za-z_-]*(?==|$)")
# What other tools call some of our flags.
_SYNONYMS = {
    "ctx-size": ("context", "context-size", "context-length", "max-model-len", "n-ctx", "num-ctx"),
    "n-predict": ("max-tokens", "max-new-tokens", "num-predict"),
    "device": ("gpu",),
}


def first_unknown_flag(arguments: Sequence[str], flags: Mapping[str, bool]) -> str | None:
    """Return the first flag that is not among `flags`, which also says whether each takes a value."""
    rest = iter(arguments)
    for argument in rest:
        if argument == "--":
            break
        if flags.get(argument):
            next(rest, None)
        elif (found := _FLAG.match(argument)) and found[0] not in flags:
            return found[0]
    return None


def _likeliest(typed: str, flags: Sequence[str]) -> str | None:
    """Of flags that match equally well, the earliest wins."""
    word = typed.lstrip("-").lower().replace("_", "-")
    word = next((ours for ours, theirs in _SYNONYMS.items() if word in theirs), word)
    by_name = {flag.lstrip("-"): flag for flag in flags}
    long_names = [flag[2:] for flag in flags if flag.startswith("--")]
    matches = [word] * (word in by_name)
    if len(word) > 2:
        matches += [name for name in long_names if name.startswith(word)]
        matches += [name for name in long_names if f"-{word}-" in f"-{name}-"]
        matches += get_close_matches(word, long_names, n=1, cutoff=0.7)
    return by_name[matches[0]] if matches else None


def advice_for(typed: str, flags: Sequence[str], other_commands: Sequence[str]) -> str:
    """Return the error for a flag that is not one of `flags`. The `other_commands` are those that do have it."""
    problem = f"No such option: {typed if typed.isprintable() else repr(typed)}."
    if other_commands:
        return f"{problem} Only these commands take it: {', '.join(other_commands)}."
    return f"{problem} Did you mean {flag}?" if (flag := _likeliest(typed, flags)) else problem
