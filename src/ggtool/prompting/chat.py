"""Turns a conversation from any API into the engine's request, and a parser for the reply."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ggtool.engine.request import Request
from ggtool.prompting.messages import ChatMessage, for_template
from ggtool.prompting.notices import notice
from ggtool.prompting.prepared import PreparedRequest
from ggtool.recipe.schema import Settings
from ggtool.resolve.text_model import TextModel
from ggtool.text.chat_template import ChatPrompt, Ending, template_effort
from ggtool.text.grammars.calls import call_grammar
from ggtool.text.grammars.constraint import AnswerRule, ThoughtRule
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.history import with_one_leading_system
from ggtool.text.reasoning import CLOSE, OPEN, THOUGHT_END
from ggtool.text.reply_parser import ReplyParser
from ggtool.text.tools import BARE_JSON, Toolbox

ANSWER_ROOM = 4096  # tokens of an output cap that a thought must leave, or else half the cap


@dataclass(frozen=True)
class Chat:
    """A conversation, and all that a client can ask of its next reply besides sampling and limits."""

    messages: Sequence[ChatMessage]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    toolbox: Toolbox = field(default_factory=Toolbox)
    grammar: Grammar | None = None  # of the answer
    budget: int | None = None  # of the thought, in tokens. -1 is no limit, and None is the effort's own
    ending: Ending = "auto"
    own_sampling: Collection[str] = ()  # the fields of Sampling that the client gave, which no default replaces
    instruction: str = ""  # to add to the system prompt


def _is_allowed(settings: Settings, effort: object) -> bool:
    allowed = settings.reasoning_effort_allow
    return not (effort and allowed) or template_effort(str(effort)) in ("none", *map(template_effort, allowed or ()))


def _short_budget(model: TextModel, chat: Chat) -> int | None:
    """Return the thought's budget for an effort that this model can keep to only with one."""
    effort = chat.variables.get("reasoning_effort")
    return model.card.short_efforts.get(str(effort)) if _is_allowed(model.settings, effort) else None


def _variables(model: TextModel, chat: Chat) -> dict[str, Any]:
    settings = model.settings
    variables = dict(settings.chat_template_kwargs or {})
    if settings.reasoning != "auto":
        variables["enable_thinking"] = settings.reasoning == "on"
    if settings.reasoning_preserve is not None:
        variables["preserve_thinking"] = settings.reasoning_preserve
    if settings.reasoning_effort:
        variables["reasoning_effort"] = settings.reasoning_effort
    variables |= chat.variables
    if not _is_allowed(settings, chat.variables.get("reasoning_effort")):
        variables["reasoning_effort"] = settings.reasoning_effort_fallback
    elif _short_budget(model, chat):
        variables["reasoning_effort"] = "medium"
    return variables


def chat_prompt(model: TextModel, chat: Chat) -> ChatPrompt:
    template, toolbox = model.template, chat.toolbox
    tools = toolbox.listed if toolbox.mode != "none" or template.own_call_syntax else ()
    messages, pictures = for_template(chat.messages, toolbox)
    messages = with_one_leading_system(messages, chat.instruction) if chat.instruction else messages
    return replace(template.prompt(messages, _variables(model, chat), tools, chat.ending), pictures=pictures)


def _answer_rule(model: TextModel, chat: Chat) -> AnswerRule:
    toolbox, syntax = chat.toolbox, model.template.call_syntax
    if toolbox.mode == "required":
        return AnswerRule(call_grammar(toolbox, syntax, has_trigger=True))
    if chat.grammar and toolbox.callable:
        return AnswerRule(call_grammar(toolbox, syntax, has_trigger=True, or_answer=chat.grammar))
    if chat.grammar or not toolbox.tools:
        return AnswerRule(chat.grammar)
    grammar = call_grammar(toolbox, syntax, has_trigger=False) if toolbox.callable else None
    return AnswerRule(grammar, syntax.trigger.encode(), is_anchored=syntax is BARE_JSON)


def _budget(model: TextModel, chat: Chat, n_room: int) -> tuple[int, list[int]]:
    """Return how many of `n_room` tokens a thought may take, and the tokens that close it then."""
    settings, tokenizer = model.settings, model.tokenizer
    n_thought_room = n_room - min(ANSWER_ROOM, -(-n_room // 2))
    closing = tokenizer.encode(THOUGHT_END)
    if message := settings.reasoning_budget_message:
        with_message = tokenizer.encode(f"\n{message}{THOUGHT_END}", parse_special=False)
        closing = with_message if len(with_message) < n_thought_room else closing
    asked = _short_budget(model, chat) if chat.budget is None else chat.budget
    limits = [limit for limit in (asked, settings.reasoning_budget) if limit is not None and limit >= 0]
    return max(0, min([n_thought_room - len(closing), *limits])), closing


def _opener(model: TextModel, prompt: ChatPrompt) -> int | None:
    """Return the token with which the model may begin a thought of its own."""
    tokens = model.tokenizer.encode(OPEN)
    can_think = len(tokens) == 1 and CLOSE in (model.template.source or "")
    return tokens[0] if can_think and not prompt.continues and not prompt.text.rstrip().endswith(CLOSE) else None


def prepare_chat(model: TextModel, chat: Chat, request: Request) -> tuple[PreparedRequest, Callable[[], ReplyParser]]:
    """Give `request` the chat's prompt and rules. Also return what makes a parser, since each reply needs its own."""
    model.check_huge_prompt([part for message in chat.messages for part in (*message.parts, message.thought)])
    prompt, max_tokens, rule = chat_prompt(model, chat), request.max_tokens, None
    model.check_prompt_text(prompt.text)
    n_room = model.room_after(len(prompt.tokens))  # before any grammar is built
    opener = None if prompt.starts_in_thought else _opener(model, prompt)
    if prompt.starts_in_thought or opener is not None:
        if max_tokens > 0:
            max_tokens = max(max_tokens, model.settings.reasoning_max_tokens_floor)
        budget, closing = _budget(model, chat, min(n_room, max_tokens) if max_tokens >= 0 else n_room)
        if budget > 0:
            rule = ThoughtRule(opener, budget, closing)
        else:  # closed in the prompt, where it takes nothing from the cap
            text = prompt.text + ("" if opener is None else f"{OPEN}\n") + THOUGHT_END
            prompt = replace(prompt, text=text, continues=None)
    if rule is None:  # there will be no thought
        advised = {name: value for name, value in model.card.without_thought.items() if name not in chat.own_sampling}
        request = replace(request, sampling=replace(request.sampling, **advised))
    stop_after = CLOSE * prompt.starts_in_thought
    request = replace(request, prompt=prompt.tokens, images=prompt.images, max_tokens=max_tokens, stop_after=stop_after)
    syntax, answer = model.template.call_syntax, _answer_rule(model, chat)
    for problem in answer.grammar.dropped if answer.grammar and answer.grammar is not chat.grammar else ():
        notice("tools: part of a schema is not enforced: %s", problem)
    new_parser = partial(ReplyParser, prompt.starts_in_thought, chat.toolbox, syntax, bool(prompt.continues))
    rule = rule and replace(rule, may_end_turn=new_parser().ends_in_calls)
    return PreparedRequest(request, rule, answer), new_parser
