"""The table of file formats, and the choice of one for a file.

To add a format, write a file in this folder with the functions that `Format` describes. Then add it to `FORMATS`, and
its name to the choices of `data.format`.
"""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath

from maxtrn.config.schema import DataConfig
from maxtrn.data.formats import arrow, csv_rows, json_rows, megatron, parquet, text, token_shards
from maxtrn.data.formats.records import ColumnChoice, Piece, Row
from maxtrn.data.streams import Stream
from maxtrn.errors import InputError
from maxtrn.storage.text_files import COMPRESSED_SUFFIXES, open_bytes, open_text


@dataclasses.dataclass(frozen=True)
class Format:
    """How to find and read one kind of file. A format needs `read_documents` or `open_ids`, and the rest is optional.

    Attributes:
        suffixes: The endings of its files' names, in lower case.
        read_documents: Yields the documents of a file, to be tokenised. It reads the column `config.text_field`.
        read_rows: Yields the rows of a file with all their columns, for chats, pairs and labelled texts. Its last
            argument names a column that the table is expected to have, by which a header can be found.
        open_ids: Returns the token ids in a file as a stream, to be read in place and not through the token cache. It
            may return None, and `read_documents` is then used.
        recognise: Returns whether a file has this format. Give it if the suffix does not tell, as `.bin` does not.
        main_file: For a format that keeps its data in several files, returns the one that stands for them all.
        list_folder: For a format that saves whole folders, returns the data files of such a folder, and no files for
            any other. Its second argument is the setting that named the folder, such as `data.train`.
    """

    suffixes: tuple[str, ...]
    read_documents: Callable[[Path, DataConfig], Iterator[Piece]] | None = None
    read_rows: Callable[[Path, DataConfig, ColumnChoice], Iterator[Row]] | None = None
    open_ids: Callable[[Path, DataConfig], Stream | None] | None = None
    recognise: Callable[[Path], bool] | None = None
    main_file: Callable[[Path], Path] | None = None
    list_folder: Callable[[Path, str], list[Path]] | None = None


# The keys are the values of `data.format`.
FORMATS = {
    "text": Format((".txt", ".text", ".md", ".rst"), text.read_documents),
    "json": Format(
        (".jsonl", ".json", ".ndjson", ".jsonlines", ".ldjson"), json_rows.read_documents, json_rows.read_rows
    ),
    "csv": Format((".csv",), csv_rows.read_documents, csv_rows.read_rows),
    "tsv": Format((".tsv", ".tab"), csv_rows.read_documents, csv_rows.read_rows),
    "parquet": Format((".parquet", ".pq"), parquet.read_documents, parquet.read_rows),
    "arrow": Format((".arrow",), arrow.read_documents, arrow.read_rows, arrow.open_ids, list_folder=arrow.saved_files),
    "megatron": Format(
        (".bin", ".idx"), open_ids=megatron.open_ids, recognise=megatron.has_index, main_file=megatron.data_file
    ),
    "tokens": Format((".bin",), open_ids=token_shards.open_ids, recognise=token_shards.has_header),
}


# Source code and markup. A file of these kinds is read as text if it is named, or matched by a glob.
_OTHER_TEXT = """
    .adoc .asm .bash .bat .bib .c .cc .cfg .clj .cmake .conf .cpp .cs .css .cu .cuh .cxx .dart .diff .el .erl .ex
    .f90 .fs .go .h .hpp .hs .htm .html .ini .java .jl .js .jsx .kt .lean .lisp .log .lua .m .markdown .mdx .mjs .ml
    .nix .org .patch .php .pl .proto .ps1 .py .pyi .pyx .r .rb .rs .s .scala .scm .sh .sql .srt .sv .swift .tex .tf
    .toml .ts .tsx .v .vhd .vtt .vue .xml .yaml .yml .zig
""".split()


def allowed_formats(config: DataConfig) -> list[Format]:
    """Returns the format that `data.format` names, or all formats if it is `auto`."""
    return list(FORMATS.values()) if config.format == "auto" else [FORMATS[config.format]]


def plain_suffix(path: PurePath) -> str:
    """Returns the suffix in lower case, ignoring that of any compression: `.jsonl` for `a.JSONL.gz`."""
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = PurePath(path.stem)
    return path.suffix.lower()


def detect_format(path: Path) -> str | None:
    """Returns the name of the format that has this file's suffix and recognises it, or None if there is none."""
    for name, file_format in FORMATS.items():
        if file_format.recognise is None:
            if plain_suffix(path) in file_format.suffixes:
                return name
        elif path.suffix.lower() in file_format.suffixes and file_format.recognise(path):
            return name
    return None


def format_of(path: Path, config: DataConfig) -> str:
    """Returns the name of the format to read `path` in: `data.format`, or else the one that its name gives."""
    if config.format != "auto":
        return config.format
    if name := detect_format(path):
        return name
    if path.suffix.lower() == ".bin":
        with open_bytes(path) as stream:
            if b"\0" in stream.read(2**20):
                raise InputError(
                    f"{path} is not a text file, has no {path.stem}.idx beside it, and has no llm.c header. Copy the "
                    "index there, or set data.format=tokens if the file is bare uint16 ids, as nanoGPT's are."
                )
    if config.version != 1 and plain_suffix(path) not in _OTHER_TEXT:
        with open_text(path, config.encoding):
            pass  # That refuses a spreadsheet or an archive, with better advice than this.
        raise InputError(
            f"The name of {path} does not tell its format. Set data.format to one of {', '.join(FORMATS)}, "
            "or give the file an ending such as .txt or .jsonl."
        )
    return "text"
