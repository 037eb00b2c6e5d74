"""A request together with the rules for its reply."""

from dataclasses import dataclass, field, replace

from ggtool.engine.request import Request
from ggtool.errors import RequestError
from ggtool.prompting.notices import notice
from ggtool.resolve.text_model import TextModel
from ggtool.text.grammars.constraint import AnswerRule, GrammarMatcher, ReplyConstraint, ThoughtRule
from ggtool.text.grammars.gbnf import gbnf_grammar
from ggtool.text.grammars.grammar import Grammar
from ggtool.text.grammars.json_schema import json_grammar
from ggtool.text.grammars.token_masks import TokenMasks
from ggtool.text.schemas import Schema


@dataclass(frozen=True)
class PreparedRequest:
    """A request whose constraint is still plain data, so that it can be sent to the model's process."""

    request: Request
    thought: ThoughtRule | None = None
    answer: AnswerRule = field(default_factory=AnswerRule)

    def constrained(self, masks: TokenMasks, matcher: GrammarMatcher | None = None) -> Request:
        if self.thought is None and self.answer == AnswerRule():
            return self.request
        return replace(self.request, constraint=ReplyConstraint(masks, self.thought, self.answer, matcher))


def schema_grammar(field: str, schema: Schema, is_strict: bool | None = False) -> Grammar:
    grammar = json_grammar(field, schema)
    for problem in grammar.check(bool(is_strict)):
        notice("%s: part of it is not enforced: %s", field, problem)
    return grammar


def answer_grammar(
    model: TextModel, gbnf: str | None = None, schema: Schema | None = None, own: Grammar | None = None
) -> Grammar | None:
    """Return the one grammar that a request gives, or else the server's. `own` is from an API's own field."""
    if not (own or gbnf) and schema is None:
        gbnf, schema = model.settings.grammar, model.settings.json_schema
    grammars = [own] if own else []
    if gbnf:
        grammars.append(gbnf_grammar("grammar", gbnf, model.tokenizer, model.n_vocab))
    if schema is not None:
        grammars.append(schema_grammar("json_schema", schema))
    if len(grammars) > 1:
        raise RequestError(grammars[1].field, f"it cannot be combined with {grammars[0].field}")
    return grammars[0] if grammars else None
