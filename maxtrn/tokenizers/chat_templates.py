"""Renders chat templates, in a sandbox, to the same text that Transformers gives."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from maxtrn.errors import InputError
from maxtrn.storage.files import JsonObject, JsonValue
from maxtrn.tokenizers.tokenizer import Tokenizer, check_text, spelling

Messages = Sequence[Mapping[str, JsonValue]]  # Each has a `role` and a `content`.


class TemplateFailure(InputError):
    """A chat template raised an error. `reason` is its own message."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The chat template failed on these messages: {reason}")
        self.reason = reason


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}`, with which some templates mark a reply. The tag adds nothing to the text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


@functools.lru_cache(maxsize=8)
def _compile_chat(template: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter sorts keys and escapes HTML.
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return sandbox.from_string(template)


def chat_template(tokenizer: Tokenizer, with_tools: bool = False) -> str | None:
    """Returns the tokenizer's chat template, if any. Of several, that is the one for tools or else the default."""
    template = tokenizer.conventions.config.get("chat_template")
    if isinstance(template, list):
        template = {item.get("name"): item.get("template") for item in template if isinstance(item, dict)}
    if isinstance(template, dict):
        template = (with_tools and template.get("tool_use")) or template.get("default")
    return template or None


def with_thought_keys(message: Mapping[str, JsonValue]) -> JsonObject:
    """Returns `message` with its thought under both of the keys that templates read, as Transformers passes it on."""
    for key in ("reasoning_content", "thinking", "reasoning"):
        if message.get(key) is not None:
            return {**message, "reasoning_content": message[key], "thinking": message.get("thinking", message[key])}
    return dict(message)


def render_chat(
    tokenizer: Tokenizer,
    messages: Messages,
    *,
    add_generation_prompt: bool = False,
    tools: Sequence[JsonObject] | None = None,
    template: str | None = None,
) -> str:
    """Returns the text of a chat, with its special tokens spelt out.

    Args:
        tokenizer: Gives the template, and the special tokens that it may use.
        messages: The turns.
        add_generation_prompt: Whether to end with the start of the assistant's next turn.
        tools: The schemas of the tools that the assistant may call.
        template: Jinja text to use in place of the tokenizer's template.
    """
    template = template or chat_template(tokenizer, tools is not None)
    if not template:
        raise InputError("The model's tokenizer has no chat template. Give a plain prompt instead.")
    return Renderer(tokenizer, template)(messages, add_generation_prompt=add_generation_prompt, tools=tools)


class Renderer:
    """One chat template, ready to be called many times. `tokenizer` gives the special tokens that it may use."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._template = template
        named = {key: spelling(value) for key, value in tokenizer.conventions.config.items() if key.endswith("_token")}
        self._variables = {"documents": None} | {key: text for key, text in named.items() if isinstance(text, str)}

    def __call__(self, messages: Messages, **variables: JsonValue) -> str:
        """Returns the text of `messages`. `variables` are `tools`, `add_generation_prompt` and the template's own."""
        defaults = {"tools": None, "add_generation_prompt": False}
        try:
            return _compile_chat(self._template).render(self._variables | defaults | variables, messages=list(messages))
        except Exception as error:  # A template is a program, and may raise any error.
            raise TemplateFailure(str(error)[:300]) from None


def chat_ids(
    tokenizer: Tokenizer,
    messages: Messages,
    *,
    add_generation_prompt: bool = False,
    tools: Sequence[JsonObject] | None = None,
    template: str | None = None,
) -> list[int]:
    """Returns the ids of the text that `render_chat` gives. No BOS is added: the template writes one if it is due."""
    messages = [with_thought_keys(message) for message in messages]
    text = render_chat(tokenizer, messages, add_generation_prompt=add_generation_prompt, tools=tools, template=template)
    return tokenizer.framing.encode(check_text(text, "The chat"), add_special_tokens=False).ids


def render_prompt(template: str, **values: JsonValue) -> str:
    """Fills in `data.prompt_template`. Unlike a chat template, it keeps its white space and refuses unknown names."""
    try:
        return _compile_prompt(template).render(**values)
    except Exception as error:
        raise InputError(f"data.prompt_template failed: {str(error)[:300]}") from None


@functools.lru_cache(maxsize=8)
def _compile_prompt(template: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    return sandbox.from_string(template)
