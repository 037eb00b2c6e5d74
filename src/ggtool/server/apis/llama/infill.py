"""llama-server's `/infill`, which editors call to complete code at the cursor."""

from ggtool.prompting.infill import NO_INFILL, OtherFile, editor_prompt
from ggtool.resolve.text_model import TextModel
from ggtool.server.apis.bodies import Body, Many
from ggtool.server.apis.chat_bodies import check_tokenized
from ggtool.server.apis.llama.completion import CompletionBody, CompletionReply
from ggtool.server.apis.wire import Json
from ggtool.server.errors import StatusError


class _Chunk(Body):
    text: str
    filename: str | None = None


class InfillBody(CompletionBody):
    input_prefix: str
    input_suffix: str
    input_extra: Many[_Chunk] | None = None
    prompt: str | None = None  # type: ignore[assignment]  # the line up to the cursor, which follows the prefix

    def own_sampling(self) -> Json:
        """llama-server's `infill` sampler keeps only the very likely tokens. The nearest here is the likeliest."""
        return super().own_sampling() | ({"temperature": 0} if "infill" in (self.samplers or ()) else {})


class InfillReply(CompletionReply):
    def __init__(self, body: InfillBody, model: TextModel) -> None:
        if model.tokenizer.infill is None:
            raise StatusError(501, NO_INFILL)
        others = [OtherFile(chunk.filename or "tmp", chunk.text) for chunk in body.input_extra or ()]
        prefixes = [body.input_prefix, body.prompt or ""]
        check_tokenized("body", *prefixes, body.input_suffix, *(text for other in others for text in other))
        prompt, is_cut = editor_prompt(model, prefixes, body.input_suffix, others, body.token_limit(model))
        super().__init__(body.model_copy(update={"prompt": prompt}), model, is_cut)
