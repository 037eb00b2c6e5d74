"""From a conversation, in whatever API it came, to the engine's request and a parser for the reply."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from ggtool.engine.request import ContextExceededError, Request
from ggtool.prepare.loaded_model import LoadedModel
from ggtool.recipe.schema import Settings
from ggtool.text.chat_template import ChatPrompt, template_effort
from ggtool.text.grammars.calls import call_grammar
from ggtool.text.grammars.constraint import AnswerRule, ReplyConstraint, ThoughtRule
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.history import Message
from ggtool.text.reasoning import CLOSE, OPEN
from ggtool.text.reply_parser import ReplyParser
from ggtool.text.tools import BARE_JSON, Toolbox

log = logging.getLogger(__name__)

ANSWER_ROOM = 4096  # tokens of an output cap that a thought must leave, or else half the cap
_THOUGHT_END = f"\n{CLOSE}\n\n"


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    toolbox: Toolbox = field(default_factory=Toolbox)
    grammar: Grammar | None = None  # of the answer
    budget: int = -1  # of the thought, in tokens


@lru_cache(maxsize=256)
def notice(text: str) -> None:
    """Logged once, since an agent repeats the cause with every request."""
    log.info("%s", text)


def _variables(settings: Settings, asked: Mapping[str, Any]) -> dict[str, Any]:
    variables = dict(settings.chat_template_kwargs or {})
    if settings.reasoning != "auto":
        variables["enable_thinking"] = settings.reasoning == "on"
    if settings.reasoning_effort:
        variables["reasoning_effort"] = settings.reasoning_effort
    variables |= asked
    effort, allowed = asked.get("reasoning_effort"), settings.reasoning_effort_allow
    if effort and allowed and template_effort(str(effort)) not in ("none", *map(template_effort, allowed)):
        variables["reasoning_effort"] = settings.reasoning_effort_fallback
    return variables


def chat_prompt(model: LoadedModel, chat: Chat) -> ChatPrompt:
    template, toolbox = model.template, chat.toolbox
    tools = toolbox.tools if toolbox.mode != "none" or template.own_call_syntax else ()
    return template.prompt(chat.messages, _variables(model.settings, chat.variables), tools)


def _answer_rule(model: LoadedModel, chat: Chat) -> AnswerRule:
    toolbox, syntax = chat.toolbox, model.template.call_syntax
    if toolbox.mode == "required":
        return AnswerRule(call_grammar(toolbox, syntax, has_trigger=True))
    if chat.grammar and toolbox.callable:
        return AnswerRule(call_grammar(toolbox, syntax, has_trigger=True, or_answer=chat.grammar))
    if chat.grammar or not toolbox.tools:
        return AnswerRule(chat.grammar)
    grammar = call_grammar(toolbox, syntax, has_trigger=False) if toolbox.callable else None
    return AnswerRule(grammar, syntax.trigger.encode(), is_anchored=syntax is BARE_JSON)


def _budget(model: LoadedModel, chat: Chat, n_room: int) -> tuple[int, list[int]]:
    """The tokens that a thought may take out of `n_room`, and those that close it then."""
    settings, tokenizer = model.settings, model.engine.tokenizer
    n_thought_room = n_room - min(ANSWER_ROOM, -(-n_room // 2))
    closing = tokenizer.encode(_THOUGHT_END)
    if message := settings.reasoning_budget_message:
        with_message = tokenizer.encode(f"\n{message}{_THOUGHT_END}", parse_special=False)
        closing = with_message if len(with_message) < n_thought_room else closing
    limits = [limit for limit in (chat.budget, settings.reasoning_budget) if limit >= 0]
    return max(0, min([n_thought_room - len(closing), *limits])), closing


def _opener(model: LoadedModel, prompt: ChatPrompt) -> int | None:
    """The token with which the model may begin a thought of its own."""
    tokens = model.engine.tokenizer.encode(OPEN)
    can_think = len(tokens) == 1 and CLOSE in (model.template.source or "")
    return tokens[0] if can_think and not prompt.is_continued and not prompt.text.rstrip().endswith(CLOSE) else None


def constrained(model: LoadedModel, request: Request, thought: ThoughtRule | None, answer: AnswerRule) -> Request:
    if thought is None and answer == AnswerRule():
        return request
    return replace(request, constraint=ReplyConstraint(model.masks, thought, answer))


def plan_turn(model: LoadedModel, chat: Chat, request: Request) -> tuple[Request, ReplyParser]:
    """`request` has the sampling and limits, and no prompt yet."""
    prompt, max_tokens, thought = chat_prompt(model, chat), request.max_tokens, None
    model.engine.check_prompt_text(prompt.text)
    n_room = model.engine.capacity.n_positions - len(prompt.tokens)
    if n_room <= 0:  # before any grammar is built
        raise ContextExceededError(len(prompt.tokens), model.engine.capacity.n_positions)
    opener = None if prompt.starts_in_thought else _opener(model, prompt)
    if prompt.starts_in_thought or opener is not None:
        if max_tokens > 0:
            max_tokens = max(max_tokens, model.settings.reasoning_max_tokens_floor)
        budget, closing = _budget(model, chat, min(n_room, max_tokens) if max_tokens >= 0 else n_room)
        if budget > 0:
            thought = ThoughtRule(opener, budget, closing)
        else:  # closed in the prompt, where it takes nothing from the cap
            prompt = model.template.prompt_of(prompt.text + ("" if opener is None else f"{OPEN}\n") + _THOUGHT_END)
    request = replace(request, prompt=prompt.tokens, max_tokens=max_tokens, stop_after=CLOSE * prompt.starts_in_thought)
    parser = ReplyParser(prompt.starts_in_thought, chat.toolbox, model.template.call_syntax)
    return constrained(model, request, thought, _answer_rule(model, chat)), parser
