"""A Hugging Face tokenizer and chat template, as GGUF metadata."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from ggtool.errors import GgtoolError
from ggtool.formats.json_file import read_json
from ggtool.formats.metadata import Value, ValueType, boolean, f32, string, u32
from ggtool.formats.vocabulary import EACH_DIGIT, GPT2_PATTERN, SPLIT_PATTERNS, TokenKind
from ggtool.rewrite.convert.config import Config


class _AddedToken(BaseModel):
    id: NonNegativeInt
    content: str
    special: bool = False


class _Splitter(BaseModel):
    type: str
    pretokenizers: list["_Splitter"] = []
    pattern: dict[str, str] = {}
    use_regex: bool = True
    individual_digits: bool = False
    add_prefix_space: bool = False

    def patterns(self) -> tuple[str, ...]:
        if self.type == "Sequence":
            return tuple(pattern for step in self.pretokenizers for pattern in step.patterns())
        if self.type == "ByteLevel" and not self.add_prefix_space:
            return (GPT2_PATTERN,) if self.use_regex else ()
        if self.type == "Digits" and self.individual_digits:
            return (EACH_DIGIT,)
        return (self.pattern.get("Regex", self.type),)


class _Processor(BaseModel):
    processors: list["_Processor"] = []
    single: list[dict[str, Any]] = []

    def adds_bos(self) -> bool:
        return any("SpecialToken" in piece for piece in self.single[:1]) or any(p.adds_bos() for p in self.processors)


class _Model(BaseModel):
    type: str = "BPE"
    vocab: dict[str, NonNegativeInt] | list[Any]
    merges: list[str | tuple[str, str]] = []


class _Tokenizer(BaseModel):
    model: _Model
    added_tokens: list[_AddedToken] = []
    pre_tokenizer: _Splitter | None = None
    post_processor: _Processor | None = None


class _Named(BaseModel):
    content: str


class _Template(BaseModel):
    name: str
    template: str


class _TokenizerConfig(BaseModel):
    bos_token: str | _Named | None = None
    eos_token: str | _Named | None = None
    pad_token: str | _Named | None = None
    chat_template: str | list[_Template] | None = None


class _GenerationConfig(BaseModel):
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    temperature: float | None = None


def _chat_template(folder: Path, config: _TokenizerConfig) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8-sig", errors="replace")
    if isinstance(config.chat_template, list):
        return next((entry.template for entry in config.chat_template if entry.name == "default"), None)
    return config.chat_template


def _special_ids(tokens: list[str], names: _TokenizerConfig, config: Config) -> dict[str, Value]:
    eos_ids = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    roles = (
        ("bos", names.bos_token, config.bos_token_id),
        ("eos", names.eos_token, next(iter(eos_ids), None)),
        ("padding", names.pad_token, None),
    )
    keys = {}
    for role, token, configured_id in roles:
        text = token.content if isinstance(token, _Named) else token
        token_id = tokens.index(text) if text in tokens else configured_id
        if token_id is not None and 0 <= token_id < len(tokens):
            keys[f"tokenizer.ggml.{role}_token_id"] = u32(token_id)
    return keys


def tokenizer_keys(folder: Path, config: Config) -> dict[str, Value]:
    path = folder / "tokenizer.json"
    tokenizer = read_json(path, _Tokenizer)
    patterns = tokenizer.pre_tokenizer.patterns() if tokenizer.pre_tokenizer else ()
    pre = next((name for name, known in SPLIT_PATTERNS.items() if known == patterns), None)
    if tokenizer.model.type != "BPE" or isinstance(tokenizer.model.vocab, list) or pre is None:
        raise GgtoolError(f"{path}: only byte-level BPE that splits text like {', '.join(SPLIT_PATTERNS)} is supported")

    tokens = [f"[PAD{token_id}]" for token_id in range(config.vocab_size)]
    kinds = [TokenKind.UNUSED] * config.vocab_size
    entries = [(token_id, text, TokenKind.NORMAL) for text, token_id in tokenizer.model.vocab.items()]
    for added in tokenizer.added_tokens:
        is_control = added.special or (added.content.startswith("<|") and added.content.endswith("|>"))
        entries.append((added.id, added.content, TokenKind.CONTROL if is_control else TokenKind.USER_DEFINED))
    for token_id, text, kind in entries:
        if token_id >= config.vocab_size:
            raise GgtoolError(f"{path}: token {text!r} has id {token_id}, past the model's {config.vocab_size} rows")
        tokens[token_id], kinds[token_id] = text, kind
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer.model.merges]

    names_path = folder / "tokenizer_config.json"
    names = read_json(names_path, _TokenizerConfig) if names_path.exists() else _TokenizerConfig()
    keys = {
        "tokenizer.ggml.model": string("gpt2"),
        "tokenizer.ggml.pre": string(pre),
        "tokenizer.ggml.tokens": Value.array(ValueType.STRING, tokens),
        "tokenizer.ggml.token_type": Value.array(ValueType.I32, kinds),
        "tokenizer.ggml.merges": Value.array(ValueType.STRING, merges),
        **_special_ids(tokens, names, config),
        "tokenizer.ggml.add_bos_token": boolean(bool(tokenizer.post_processor and tokenizer.post_processor.adds_bos())),
    }
    if template := _chat_template(folder, names):
        keys["tokenizer.chat_template"] = string(template)
    return keys


def sampling_keys(folder: Path) -> dict[str, Value]:
    path = folder / "generation_config.json"
    config = read_json(path, _GenerationConfig) if path.exists() else _GenerationConfig()
    reals = {"top_p": config.top_p, "min_p": config.min_p, "temp": config.temperature}
    keys = {f"general.sampling.{key}": f32(value) for key, value in reals.items() if value is not None}
    if config.top_k is not None:
        keys["general.sampling.top_k"] = Value.of(ValueType.I32, config.top_k)
    return keys
