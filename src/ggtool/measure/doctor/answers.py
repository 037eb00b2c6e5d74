"""The Answers check: a few facts, a tool call and a drawn picture, through the chat template."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from PIL import Image, ImageDraw

from ggtool.engine.request import ContextExceededError, Request, Token
from ggtool.engine.settings import Sampling
from ggtool.measure.doctor.exactness import erase_slots
from ggtool.measure.doctor.pace import Pace
from ggtool.measure.doctor.verdict import REPORT_IT, Verdict, judged
from ggtool.models.chooser import Mask
from ggtool.prompting.chat import Chat, prepare_chat
from ggtool.prompting.messages import ChatMessage, MessagePart
from ggtool.resolve.loaded_model import LoadedModel
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.grammars.matcher import matcher_for
from ggtool.text.grammars.token_masks import TokenMasks
from ggtool.text.tools import Tool, Toolbox

_WEATHER = Tool(
    "tools",
    "get_weather",
    "Get the current weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)


@dataclass(frozen=True)
class _Question:
    name: str
    parts: list[MessagePart]
    right: str  # a pattern to find in the answer, or for a tool in the call's name and arguments
    toolbox: Toolbox = field(default_factory=Toolbox)


class _LocalMatcher:
    """Follows a grammar in this process. The server does that in a worker, since its grammars come from clients."""

    def __init__(self, masks: TokenMasks, grammar: Grammar) -> None:
        self._matcher, self._n_read = matcher_for(masks, grammar).for_reply(), 0

    def masks(self, tokens: Sequence[int], draft: Sequence[int]) -> list[Mask]:
        unread, self._n_read = tokens[self._n_read :], len(tokens)
        return self._matcher.advance(unread, draft)

    def warm_up(self) -> None:
        return


def chat_without_thought(parts: list[MessagePart]) -> Chat:
    return Chat([ChatMessage("user", parts)], {"enable_thinking": False}, budget=0)


def _red_circle() -> bytes:
    image, file = Image.new("RGB", (256, 256), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((40, 40, 216, 216), fill="red")
    image.save(file, "PNG")
    return file.getvalue()


def _questions(model: LoadedModel) -> Iterator[_Question]:
    yield _Question("a capital", ["What is the capital of France? Answer in one word."], r"\bparis\b")
    yield _Question("a sum", ["What is 12 + 30? Answer with the number only."], r"\b42\b")
    yield _Question("a day", ["Which day of the week comes after Monday? Answer in one word."], r"\btuesday\b")
    request = "Use the tool to get the current weather in Lisbon."
    yield _Question("a tool call", [request], r"^get_weather.*lisbon", Toolbox([_WEATHER]))
    if model.image_reader:
        picture = model.image_reader.read("picture", _red_circle())
        yield _Question("a picture", [picture, "What colour is this shape? Answer in one word."], r"\bred\b")


def _is_answered(model: LoadedModel, question: _Question, pace: Pace) -> bool | None:
    """Return whether the answer is right, or None if the question would take too long or does not fit."""
    has_tools = bool(question.toolbox.tools)
    chat = replace(chat_without_thought(question.parts), toolbox=question.toolbox, own_sampling=vars(Sampling()))
    try:
        prepared, new_parser = prepare_chat(model, chat, Request([], Sampling(temperature=0), 128 if has_tools else 24))
    except ContextExceededError:
        return None
    if len(prepared.request.prompt) > 64 and not pace.affords(len(prepared.request.prompt), n_steps=4):
        return None
    parser, pieces = new_parser(), []
    grammar = prepared.answer.grammar
    request = prepared.constrained(model.masks, _LocalMatcher(model.masks, grammar) if grammar else None)
    erase_slots(model.engine)
    for event in model.engine.generate(request):
        pieces += parser.push(event.text) if isinstance(event, Token) else parser.finish(event.reason == "eos")
    text = "".join(piece.text for piece in pieces if piece.kind in (("call", "arguments") if has_tools else ("text",)))
    return bool(re.search(question.right, text, re.IGNORECASE | re.DOTALL))


def check_answers(model: LoadedModel, pace: Pace, is_bonsai: bool) -> Verdict:
    """Ask each question. A small model may be sound and still miss, so a miss fails only a Bonsai."""
    if not model.template_source:
        return Verdict("Answers", "skipped", "the model has no chat template")
    outcomes = {question.name: _is_answered(model, question, pace) for question in _questions(model)}
    right, missed, unasked = ([name for name in outcomes if outcomes[name] is kind] for kind in (True, False, None))
    groups = {"right": right, "missed": missed, "left out, as too long here": unasked}
    summary = "; ".join(f"{label}: {', '.join(names)}" for label, names in groups.items() if names)
    figures = {"right": len(right), "asked": len(right) + len(missed)}
    if missed and not is_bonsai:
        return Verdict("Answers", "noted", summary, figures)
    advice = f"try the file's own chat template, -ctk f16 -ctv f16, and then --backend cpu; {REPORT_IT}"
    return judged("Answers", not missed, summary, figures, advice)
