"""Reads and tokenises dialogues."""

import functools
import json
from collections.abc import Iterator

from maxtrn.config.schema import DataConfig
from maxtrn.data.cache.entries import cached
from maxtrn.data.cache.token_file import Footer, TokenFile, Written
from maxtrn.data.chat import tuning
from maxtrn.data.chat.dialogues import Columns, DialogueReader, Form
from maxtrn.data.chat.turns import BadRow, Message, TurnReader
from maxtrn.data.formats.records import Row
from maxtrn.data.sources import Source, cache_folder
from maxtrn.data.streams import Chunk
from maxtrn.data.version1.replies import Version1Chat
from maxtrn.registry import Rows
from maxtrn.storage.files import JsonObject, JsonValue
from maxtrn.tokenizers.tokenizer import Tokenizer, check_text

_KEPT_KEYS = ("name", "tool_call_id", "reasoning_content", "thinking")


class _TurnReader(TurnReader):
    def text(self, value: JsonValue, what: str, where: str) -> str:
        if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
            return "".join(self.text(part.get("text"), what, where) for part in value)
        if not isinstance(value, str | int | float | None):
            raise BadRow(where, "a field that is not text", f"{what} is not text, but {value!r:.60}")
        return check_text("" if value is None else str(value), where)

    def finish(self, message: Message, others: JsonObject, what: str, where: str) -> Message:
        content = message["content"]
        if message["role"] == "tool" and isinstance(content, dict):
            content = json.dumps(content, ensure_ascii=False)
        message["content"] = self.text(content, what, where)
        message |= {key: others[key] for key in _KEPT_KEYS if others.get(key)}
        if others.get("weight", 1) not in (0, 1):
            raise BadRow(where, "a weight of another kind", f"{what} has the weight {others['weight']!r:.40}")
        return message | ({"weight": 0} if others.get("weight") == 0 else {})


class _DialogueReader(DialogueReader):
    turns = _TurnReader()

    def _add_thought(self, reply: list[Message], unread: JsonObject, where: str) -> bool:
        return False

    def _is_wanted(self, label: JsonValue, where: str) -> bool:
        return str(label).strip().lower() != "false"

    def _request(
        self, text: str, context: str, row: Row, cells: JsonObject, columns: Columns
    ) -> tuple[list[Message], Form]:
        if self._template:
            return [{"role": "user", "content": self._fill_template(text, context, row, cells)}], "raw"
        turns, form = super()._request(text, context, row, cells, columns)
        return turns, "chat" if str(columns["prompt"]).strip().lower() == "instruction" else form


def cached_dialogues(
    source: Source, tokenizer: Tokenizer, config: DataConfig, kind: Rows, announcement: str | None
) -> TokenFile:
    """Returns the chats or the pairs of `source`, cut to `data.seq_len`."""
    chat = Version1Chat(tokenizer, config)
    pairs = kind is Rows.PAIRS
    settings = (tokenizer.fingerprint, chat.identity, pairs, config.seq_len, config.skip_bad_rows)
    key = ("dialogues", 2, tuning.identify_rows(source, config), *settings)
    tokenise = functools.partial(_tokenise, source, chat, config, pairs)
    return cached(source, key, tokenise, cache_folder(config), announcement)


def _tokenise(source: Source, chat: Version1Chat, config: DataConfig, pairs: bool, footer: Footer) -> Iterator[Written]:
    reader = _DialogueReader(config, pairs, config.prompt_template)
    untemplated = 0
    for row, dialogue in tuning.read_dialogues(source, reader, config, footer):
        assert dialogue is not None
        try:
            sides, is_templated = chat.encode(dialogue, config.seq_len)
        except BadRow as error:
            if not config.skip_bad_rows:
                raise
            tuning.count(footer.dropped, error.kind, tuning.line_of(row, source))
            continue
        document = tuning.fit(sides, config.seq_len, footer, tuning.line_of(row, source))
        if document is not None:
            footer.templated += is_templated
            untemplated += not is_templated
            yield Written(Chunk.from_documents([document]))
    tuning.finish(source, footer, reader.columns, chat.template_name, untemplated)
