"""Chat templates, rendered in a sandbox to the text that Transformers gives."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from maxtrn.data.formats.records import Piece, check_text
from maxtrn.errors import InputError
from maxtrn.tokenizers.tokenizer import Tokenizer, spelling

Messages = Sequence[Mapping[str, Any]]


class _Replies(jinja2.ext.Extension):
    """`{% generation %}` marks a reply, and adds nothing to the text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Replies, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter sorts keys and escapes HTML.
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
    return sandbox.from_string(template)


def chat_template(tokenizer: Tokenizer, with_tools: bool = False) -> str | None:
    """The tokenizer's own. Of several, that is the default, or the one for tools."""
    found = tokenizer.conventions.config.get("chat_template")
    if isinstance(found, list):
        found = {item.get("name"): item.get("template") for item in found if isinstance(item, dict)}
    if isinstance(found, dict):
        found = (with_tools and found.get("tool_use")) or found.get("default")
    return found or None


def render_chat(
    tokenizer: Tokenizer,
    messages: Messages,
    *,
    add_generation_prompt: bool = False,
    tools: Sequence[Any] | None = None,
    template: str | None = None,
) -> str:
    """The text of `messages`, with its special tokens spelt out, under `template` or the tokenizer's own."""
    if not (template := template or chat_template(tokenizer, tools is not None)):
        raise InputError("The model's tokenizer has no chat template. Give a plain prompt instead.")
    named = {key: spelling(value) for key, value in tokenizer.conventions.config.items() if key.endswith("_token")}
    markers = {key: text for key, text in named.items() if isinstance(text, str)}
    try:
        return _compiled(template).render(
            messages=list(messages), tools=tools, documents=None, add_generation_prompt=add_generation_prompt, **markers
        )
    except Exception as error:  # A template is a program, and may fail as any other.
        raise InputError(f"The chat template failed on these messages: {str(error)[:300]}") from None


def render_prompt(template: str, **values: Any) -> str:
    """`data.prompt_template`, filled in. Unlike a chat's, it keeps its white space, and may name only what there is."""
    try:
        return _compiled_prompt(template).render(**values)
    except Exception as error:
        raise InputError(f"data.prompt_template failed: {str(error)[:300]}") from None


@functools.lru_cache(maxsize=8)
def _compiled_prompt(template: str) -> jinja2.Template:
    options: dict[str, Any] = {"keep_trailing_newline": True, "undefined": jinja2.StrictUndefined}
    return jinja2.sandbox.ImmutableSandboxedEnvironment(**options).from_string(template)


def chat_ids(tokenizer: Tokenizer, messages: Messages, **options: Any) -> list[int]:
    """The ids of `render_chat`. The template has put in whatever BOS there is to be."""
    text = check_text(Piece(render_chat(tokenizer, messages, **options), "The chat"))
    return tokenizer.framing.encode(text, add_special_tokens=False).ids
