"""Makes the chat template that a run trains with and exports, from the model's own or from a prompt template.

Whatever maxtrn adds to a dialogue's text is written in Jinja here, so that a server gives the same text.
"""

import datetime
import json
import re
from collections.abc import Mapping
from typing import NamedTuple

import jinja2

from maxtrn.errors import InputError
from maxtrn.storage.files import JsonValue

# It needs no token that a base model lacks.
DEFAULT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '<|' + message.role + '|>\\n' + message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


class Gaps(NamedTuple):
    """What a template cannot write. `fill_gaps` turns each into something that it can."""

    tools: bool = False
    calls: bool = False
    results: bool = False
    system: bool = False
    strings: bool = False  # It takes a turn's content only as a list of parts.


# Each of these rewrites `messages` before the model's own template runs, and changes nothing in a dialogue that has
# no such content.
_TOOLS = """\
{#- The tools are listed in the system turn. #}
{%- if tools %}
    {%- set offer = 'You can call these tools:\\n<tools>\\n' ~ (tools | map('tojson') | join('\\n')) ~ '\\n</tools>' %}
    {%- if messages[0].role == 'system' %}
        {%- set messages = [{'role': 'system', 'content': messages[0].content ~ '\\n\\n' ~ offer}] + messages[1:] %}
    {%- else %}
        {%- set messages = [{'role': 'system', 'content': offer}] + messages %}
    {%- endif %}
    {%- set tools = none %}
{%- endif %}
"""
_CALLS = """\
{#- A tool call is written as text in its reply. #}
{%- set rewritten = namespace(turns=[], text='') %}
{%- for turn in messages %}
    {%- if turn.tool_calls %}
        {%- set rewritten.text = turn.content or '' %}
        {%- for call in turn.tool_calls %}
            {%- set call = call.function or call %}
            {%- set arguments = call.arguments if call.arguments is string else call.arguments | tojson %}
            {%- set body = '{"name": ' ~ (call.name | tojson) ~ ', "arguments": ' ~ arguments ~ '}' %}
            {%- set before = rewritten.text ~ '\\n' if rewritten.text else '' %}
            {%- set rewritten.text = before ~ '<tool_call>\\n' ~ body ~ '\\n</tool_call>' %}
        {%- endfor %}
        {%- set turn = dict(turn.items() | rejectattr(0, 'eq', 'tool_calls'), content=rewritten.text) %}
    {%- endif %}
    {%- set rewritten.turns = rewritten.turns + [turn] %}
{%- endfor %}
{%- set messages = rewritten.turns %}
"""
_AS_USER = """\
{#- A turn of the role ROLE becomes the user's, and is joined to the user's turns beside it. #}
{%- set rewritten = namespace(turns=[], joins=false) %}
{%- for turn in messages %}
    {%- set is_moved = turn.role == 'ROLE' %}
    {%- if is_moved %}
        {%- set text = turn.content if turn.content is string else turn.content | tojson %}
        {%- set turn = {'role': 'user', 'content': TEXT} %}
    {%- endif %}
    {%- set follows_user = rewritten.turns and rewritten.turns[-1].role == 'user' %}
    {%- if follows_user and turn.role == 'user' and (is_moved or rewritten.joins) %}
        {%- set turn = dict(turn, content=rewritten.turns[-1].content ~ '\\n\\n' ~ turn.content) %}
        {%- set rewritten.turns = rewritten.turns[:-1] %}
    {%- endif %}
    {%- set rewritten.turns = rewritten.turns + [turn] %}
    {%- set rewritten.joins = is_moved %}
{%- endfor %}
{%- set messages = rewritten.turns %}
"""
_RESULTS = _AS_USER.replace("ROLE", "tool").replace("TEXT", "'<tool_response>\\n' ~ text ~ '\\n</tool_response>'")
_SYSTEM = _AS_USER.replace("ROLE", "system").replace("TEXT", "text")
_STRINGS = """\
{#- A turn's text becomes a list of one part. #}
{%- set rewritten = namespace(turns=[]) %}
{%- for turn in messages %}
    {%- set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content %}
    {%- set rewritten.turns = rewritten.turns + [dict(turn, content=parts)] %}
{%- endfor %}
{%- set messages = rewritten.turns %}
"""


def fill_gaps(template: str, gaps: Gaps) -> str:
    """Returns `template` after a preamble that rewrites what it cannot write."""
    fillers = (_TOOLS, _CALLS, _RESULTS, _SYSTEM, _STRINGS)
    return "".join(filler for filler, is_needed in zip(fillers, gaps, strict=True) if is_needed) + template


def is_dated(template: str) -> bool:
    """Returns whether `template` writes the day on which it is rendered."""
    return "strftime_now(" in template


def fix_date(template: str, date: datetime.date) -> str:
    """Returns `template` with `date` in place of each call for today's."""
    fixed = _TODAY.sub(lambda call: _literal(date.strftime(call[2])), template)
    if is_dated(fixed):
        raise InputError(
            "The chat template calls strftime_now with a format that is not a plain string, so its date cannot be "
            "fixed. Give data.chat_template a copy with the date written out."
        )
    return fixed


def with_defaults(template: str, options: Mapping[str, JsonValue]) -> str:
    """Returns `template` with these values for the variables that a caller does not give."""
    lines = [f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}\n" for name, value in options.items()]
    return "".join(lines) + template


def from_prompt_template(prompt_template: str, writes_bos: bool, prompt_column: str) -> str:
    """Returns a chat template that writes each of the user's turns by `prompt_template`, and ends a reply with EOS.

    The turn's content is the variable `prompt`, and its keys `context` and `row` are the variables of those names. For
    a turn with no `row`, as a chat client sends it, `row` has the content under `prompt_column`.
    """
    body = []
    try:
        # A chat template drops the white space around its tags, so the prompt's own text is put in quotes.
        for _, kind, text in jinja2.Environment(keep_trailing_newline=True).lex(prompt_template):
            if kind == "data":
                body.append(f"{{{{ {_literal(text)} }}}}")
            elif not kind.startswith(("comment", "raw")):
                body.append(text.strip() if kind.endswith(("_begin", "_end")) else text)
    except jinja2.TemplateError as error:
        raise InputError(f"data.prompt_template failed: {error}") from None
    plain_row = f"{{{_literal(prompt_column)}: prompt}}"
    return (
        ("{{ bos_token }}" if writes_bos else "")
        + "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        + "{% for turn in messages %}{% if turn.role == 'user' %}"
        + "{% set prompt = turn.content %}{% set context = turn.context or '' %}"
        + f"{{% set row = turn.row or {plain_row} %}}"
        + "".join(body)
        + "{% elif turn.role == 'assistant' %}{{ turn.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
