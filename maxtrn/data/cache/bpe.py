"""Trains a byte-level BPE tokenizer on the corpus, for `data.tokenizer=bpe:SIZE`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from maxtrn.data.cache.entries import building
from maxtrn.data.sources import Source
from maxtrn.logs import log
from maxtrn.storage.files import fingerprint
from maxtrn.tokenizers.loading import read_tokenizer
from maxtrn.tokenizers.tokenizer import BOS, EOS, SubwordTokenizer, check_text

SAMPLE_CHARS = 2**25  # More text hardly changes the merges, and this bounds time and memory.


def corpus_bpe(sources: Sequence[Source], size: int, folder: Path) -> SubwordTokenizer:
    """Returns the BPE of `size` tokens for `sources`. It is trained now, unless the cache in `folder` has it."""
    path = folder / f"bpe-{fingerprint(size, [source.identify() for source in sources])}.json"
    with building(path, path.exists) as file:
        if file:
            log.info(f"Training a BPE tokenizer of {size:,} tokens")
            file.write(_train(_sample(sources), size).to_str().encode())
    tokenizer = read_tokenizer(str(path))
    if tokenizer.size < size:
        log.warning(f"The text has merges for only {tokenizer.size:,} of the {size:,} tokens asked for.")
    return tokenizer


def _sample(sources: Sequence[Source]) -> Iterator[str]:
    """Yields the start of each source, in equal shares. What one leaves unused goes to those after it."""
    left = SAMPLE_CHARS
    for done, source in enumerate(sources):
        stop_at = left - left // (len(sources) - done)
        for piece in source.read_documents():
            if left <= stop_at:
                break
            if isinstance(piece.content, str):
                yield check_text(piece.content, piece.where)
            left -= len(piece.content)


def _train(texts: Iterator[str], size: int) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[BOS, EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer
