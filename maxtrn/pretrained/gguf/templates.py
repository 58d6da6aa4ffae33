"""Prepares a chat template for llama.cpp, so that a chat has the same ids there as here."""

import json
import re

import gguf

from maxtrn.errors import InputError
from maxtrn.tokenizers.chat_templates import TemplateFailure, chat_template, render_chat
from maxtrn.tokenizers.tokenizer import Tokenizer, spelling

_KEPT = "'role': turn.role, 'reasoning_content': turn.reasoning_content, 'thinking': turn.thinking"
_WITH_PARTS = _KEPT + ", 'name': turn.name, 'tool_call_id': turn.tool_call_id, 'content': parts"
_TOOL_LINES = r"{% for tool in tools %}{{ tool | tojson }}{{ '' if loop.last else '\n' }}{% endfor %}"
# `template_edits.fill_gaps` uses `dict()` and `map` with a filter, which llama.cpp's Jinja lacks. Stored runs have
# those templates, so they are reworded here. The copy of a turn keeps the keys that a server passes on.
_REWORDED = {
    "{%- set offer = 'You can": "{%- set tool_lines %}" + _TOOL_LINES + "{% endset %}{%- set offer = 'You can",
    r"'You can call these tools:\n<tools>\n' ~ (tools | map('tojson') | join('\n'))": (
        r"'You can call these tools:\n<tools>\n' ~ tool_lines"
    ),
    "dict(turn.items() | rejectattr(0, 'eq', 'tool_calls'), content=rewritten.text)": (
        "{" + _KEPT + ", 'content': rewritten.text}"
    ),
    r"dict(turn, content=rewritten.turns[-1].content ~ '\n\n' ~ turn.content)": (
        r"{'role': 'user', 'content': rewritten.turns[-1].content ~ '\n\n' ~ turn.content}"
    ),
    "dict(turn, content=parts)": (
        "({" + _WITH_PARTS + ", 'tool_calls': turn.tool_calls} if turn.tool_calls else {" + _WITH_PARTS + "})"
    ),
}


def start_of_chat(tokenizer: Tokenizer) -> str | None:
    """Returns the prompt for a chat's first reply, or None if there is no chat template."""
    if not chat_template(tokenizer):
        return None
    try:
        return render_chat(tokenizer, [{"role": "user", "content": "Hello"}], add_generation_prompt=True)
    except TemplateFailure as error:
        raise InputError(
            f"llama.cpp needs a chat template that takes one user turn alone, and this one fails: {error.reason}. "
            "Write the model with --format hf, change its chat_template.jinja, and convert that folder."
        ) from None


def add_templates(writer: gguf.GGUFWriter, tokenizer: Tokenizer, leading_space: bool) -> None:
    """Adds the chat template, and the one for tools if that is another. With `leading_space`, each writes one first."""
    default = chat_template(tokenizer)
    if not default:
        return
    for_tools = chat_template(tokenizer, with_tools=True)
    named = {"default": default} | ({"tool_use": for_tools} if for_tools and for_tools != default else {})
    prepared = []
    for name, text in named.items():
        for ours, portable in _REWORDED.items():
            text = text.replace(ours, portable)
        space = "{{ ' ' }}" if leading_space else ""
        prepared.append({"name": name, "template": _token_variables(text, tokenizer) + space + text})
    writer.add_chat_template(prepared)


def _token_variables(template: str, tokenizer: Tokenizer) -> str:
    """Returns Jinja that sets those of the template's special tokens to which llama.cpp would give another value.

    It knows only `bos_token` and `eos_token`, and gives both even where the tokenizer's config has none.
    """
    theirs = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    lines = []
    for name in sorted(set(re.findall(r"\b\w+_token\b", template))):
        ours = spelling(tokenizer.conventions.config.get(name))
        ours = ours if isinstance(ours, str) else ""
        if ours != (tokenizer.framing.id_to_token(theirs[name]) if name in theirs else ""):
            lines.append(f"{{%- set {name} = {json.dumps(ours, ensure_ascii=False)} %}}")
    return "".join(f"{line}\n" for line in lines)
