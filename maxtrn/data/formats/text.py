"""Reads plain text. A file is one document, of any size."""

from collections.abc import Iterator
from pathlib import Path

from maxtrn.config.schema import DataConfig
from maxtrn.data.formats.records import PIECE_CHARS, Piece, check_no_zeros, split_text
from maxtrn.storage.text_files import open_text


def read_documents(path: Path, config: DataConfig) -> Iterator[Piece]:
    with open_text(path, config.encoding) as file:
        for piece in split_text(iter(lambda: file.read(PIECE_CHARS), ""), str(path)):
            if config.version != 1:
                check_no_zeros(str(piece.content), piece.where)
            yield piece
