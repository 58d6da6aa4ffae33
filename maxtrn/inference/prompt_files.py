"""Reads a file of prompts for `maxtrn generate --prompts`: texts or dialogues, with any tools."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maxtrn.config.schema import DataConfig
from maxtrn.data.cache.token_file import Footer
from maxtrn.data.chat.dialogues import Dialogue
from maxtrn.data.chat.prompts import PromptReader
from maxtrn.data.chat.replies import Chat
from maxtrn.data.chat.tuning import read_dialogues
from maxtrn.data.chat.turns import BadRow, read_tools
from maxtrn.data.formats.json_rows import parse_rows
from maxtrn.data.formats.records import Cell, Row
from maxtrn.data.formats.table import format_of
from maxtrn.data.sources import Source, find_sources
from maxtrn.errors import InputError
from maxtrn.inference.generation import Generator, Prompt, PromptTooLong
from maxtrn.logs import warn_once
from maxtrn.storage.files import JsonObject, JsonValue
from maxtrn.storage.text_files import open_text
from maxtrn.tokenizers.chat_templates import chat_template
from maxtrn.tokenizers.tokenizer import Tokenizer


class Framing(NamedTuple):
    """What is added to every prompt. Each of the three makes a chat of a plain text.

    Attributes:
        chat: Whether a plain text is sent as a user's turn.
        system: The system turn of each prompt that has none.
        tools: The schemas of the tools of each prompt that has none.
    """

    chat: bool = False
    system: str | None = None
    tools: list[JsonObject] | None = None


class PromptRow(NamedTuple):
    """A row's own fields as JSON values, and the prompt that they make, or None if it is too long."""

    fields: JsonObject
    prompt: Prompt | None


def read_tools_file(name: str) -> list[JsonObject]:
    """Returns the schemas in a JSON file, which has a list of them, one on each line, or a list under `tools`."""
    with open_text(Path(name).expanduser()) as file:
        rows = [row for row, _ in parse_rows(file, name)]
    if len(rows) == 1 and isinstance(rows[0], dict) and isinstance(rows[0].get("tools"), list):
        rows = rows[0]["tools"]
    functions = [row.get("function", row) if isinstance(row, dict) else None for row in rows]
    if not rows or not all(isinstance(one, dict) and isinstance(one.get("name"), str) for one in functions):
        raise InputError(f'{name} must hold a list of tools, each with a name, as in [{{"name": "get_weather"}}].')
    return read_tools(rows, name) or []


class PromptEncoder:
    """Turns a dialogue into a prompt. A chat is rendered as fine-tuning renders it, so none of it can be lost."""

    def __init__(self, generator: Generator, tokenizer: Tokenizer, framing: Framing, config: DataConfig) -> None:
        self._generator = generator
        self._framing = framing
        self._chat = Chat(tokenizer, config) if chat_template(tokenizer) else None

    def __call__(self, dialogue: Dialogue) -> Prompt:
        chat, system, tools = self._framing
        turns = dialogue.prompt
        try:
            if dialogue.form == "strings" and not (chat or tools) and system is None:
                return self._generator.encode(turns[0]["content"])
            if self._chat is None:
                raise InputError("The model's tokenizer has no chat template. Give a plain prompt instead.")
            if system is not None and turns[0]["role"] != "system":
                turns = [{"role": "system", "content": system}, *turns]
            framed = dialogue._replace(prompt=turns, form="chat", tools=dialogue.tools or tools)
            ids, how = self._chat.encode_prompt(framed)
            if how.is_extended:
                warn_once(
                    "The model's chat template has no place for some tools or turns. They are written as fine-tuning "
                    "would write them, which this model may not have learned."
                )
            return self._generator.encode(ids, is_chat=True)
        except BadRow as error:
            raise InputError(error.without_skipping) from None
        except PromptTooLong as error:
            raise PromptTooLong(f"{dialogue.where}: {error}") from None
        except InputError as error:
            raise InputError(f"{dialogue.where}: {error}") from None


class PromptFile:
    """The rows of the files that `name` stands for. Each iteration reads them again."""

    def __init__(self, name: str, encode: PromptEncoder, config: DataConfig) -> None:
        if config.overlong == "truncate":
            raise InputError("A prompt is never cut. To pass over those that are too long, set data.overlong=drop.")
        self.sources = [_by_lines(source, config) for source in find_sources(name, "--prompts", config)]
        self._encode = encode
        self._config = config

    def __iter__(self) -> Iterator[PromptRow]:
        for source in self.sources:
            try:
                for row, dialogue in read_dialogues(source, _Reader(self._config), self._config, Footer()):
                    assert dialogue is not None
                    yield PromptRow(_as_json(dict(zip(row.names, row.values, strict=True))), self._prompt(dialogue))
            except BadRow as error:
                raise InputError(error.without_skipping) from None

    def _prompt(self, dialogue: Dialogue) -> Prompt | None:
        try:
            return self._encode(dialogue)
        except PromptTooLong as error:
            if self._config.overlong == "drop":
                return None
            raise InputError(f"{error} Or add data.overlong=drop, and such rows get no completion.") from None


class _Reader(PromptReader):
    """Takes a column `text` for the prompt too, if there is no other."""

    def __init__(self, config: DataConfig) -> None:
        super().__init__(config)
        if not config.columns.keys() & self._schema.keys():
            self._schema = {**self._schema, "text": ("text",)}

    def _find_schema(self, row: Row) -> dict[str, str]:
        return {"prompt" if key == "text" else key: name for key, name in super()._find_schema(row).items()}


def _by_lines(source: Source, config: DataConfig) -> Source:
    """Returns `source`, or if it is plain text, a source in which each of its lines is a prompt."""
    path = source.path
    if path is None or format_of(path, config) != "text":
        return source

    def read_rows(expected: object) -> Iterator[Row]:
        with open_text(path, config.encoding) as file:
            for number, line in enumerate(file, 1):
                yield Row(("prompt",), [line.removesuffix("\n")], f"{source.name}, line {number}")

    return dataclasses.replace(source, read_rows=read_rows)


def _as_json(value: Cell) -> JsonValue:
    """Returns a cell as JSON can hold it, with its nulls. A value of another type, such as a date, becomes text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not np.isfinite(value):
        return None if np.isnan(value) else str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)
