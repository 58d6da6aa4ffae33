import base64
import json

import numpy as np
import pytest
import tiktoken
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tiktoken._educational import bpe_train

import maxtrn
from helpers import TEXTS, refused
from maxtrn.data.corpus import prepare
from maxtrn.data.formats.records import PIECE_CHARS
from maxtrn.pretrained.resolving import resolve
from maxtrn.tokenizers.loading import read_tokenizer
from maxtrn.tokenizers.tiktoken_ranks import PATTERNS

AWKWARD = "It's 12345 cats'  naïve\n\n\tHTTPServer 🙂 <|eos|> the river.  \n"


def corpus_of(*overrides):
    return prepare(resolve(maxtrn.load_config("base", ["data.holdout=0", *overrides])))


@pytest.fixture(scope="module")
def bpe(corpus):
    return corpus_of(f"data.train={corpus}", "data.tokenizer=bpe:290").tokenizer


def test_bpe_has_its_size_and_shortens_the_text(bpe):
    assert bpe.size == 290
    assert sum(map(len, bpe.encode(TEXTS))) < 0.6 * len("".join(TEXTS))


@given(text=st.text() | st.just(AWKWARD))
def test_bpe_round_trips_and_counts_raw_bytes(bpe, text):
    (ids,) = bpe.encode([text])
    assert bpe.decode(ids) == text
    assert bpe.token_bytes[ids].sum() == len(text.encode())
    assert bpe.eos not in ids


@pytest.mark.parametrize("pattern", PATTERNS)
def test_rank_file_gives_tiktokens_ids(pattern, tmp_path):
    ranks = bpe_train(" ".join(TEXTS) + AWKWARD * 3, 330, PATTERNS[pattern], visualise=None)
    path = tmp_path / "tokenizer.model"
    path.write_text("".join(f"{base64.b64encode(token).decode()} {rank}\r\n" for token, rank in ranks.items()))
    oracle = tiktoken.Encoding("test", pat_str=PATTERNS[pattern], mergeable_ranks=ranks, special_tokens={})
    ours = read_tokenizer(str(path), pattern)
    assert [ids.tolist() for ids in ours.encode([AWKWARD, *TEXTS])] == oracle.encode_ordinary_batch([AWKWARD, *TEXTS])
    assert ours.token_bytes.tolist() == [*map(len, ranks), 0, 0]
    with pytest.raises(maxtrn.InputError, match=r"Set data\.tokenizer_pattern"):  # No known file has this size.
        read_tokenizer(str(path))


def sentencepiece_like(folder):
    """As Llama 2's: a space put in front, and bytes for what the vocabulary lacks."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.train_from_iterator([*TEXTS, "one two"], tokenizers.trainers.BpeTrainer(special_tokens=["[go]", "[end]"]))
    inner.pre_tokenizer = None
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    inner.normalizer = tokenizers.normalizers.Sequence(steps)
    inner.enable_truncation(8)
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "[go]", "eos_token": {"content": "[end]"}}))
    return folder


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_long_text_is_tokenised_as_if_whole(kind, tmp_path):
    text = " ".join(TEXTS * 150)
    assert len(text) > 2 * PIECE_CHARS
    (tmp_path / "long.txt").write_text(text)
    name = "bpe:290" if kind == "bpe" else sentencepiece_like(tmp_path)
    corpus = corpus_of(f"data.train={tmp_path}/long.txt", f"data.tokenizer={name}")
    stream, tokenizer = corpus.train[0].content, corpus.tokenizer
    np.testing.assert_array_equal(stream.read(0, len(stream)).tokens, [0, *tokenizer.encode([text])[0], 1])
    assert tokenizer.token_bytes[stream.read(0, len(stream)).tokens].sum() == len(text.encode()) + (kind != "bpe")


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "does not exist"), ('{"a": 1}', "not a tokenizer.json"), ("YQ== 0\nwhat is this\n", "line 2")],
)
def test_bad_tokenizer_file(content, words, corpus, capsys, tmp_path):
    if content:
        (tmp_path / "tok.json").write_text(content)
    assert words in refused(capsys, "prepare", "base", f"data.train={corpus}", f"data.tokenizer={tmp_path}/tok.json")


def test_vocabulary_smaller_than_the_tokenizer(corpus, capsys):
    assert "beyond model.vocab_size=100" in refused(
        capsys, "prepare", "base", f"data.train={corpus}", "model.vocab_size=100"
    )


@pytest.mark.slow
def test_hub_name_gives_transformers_ids():
    import transformers

    oracle, ours = transformers.AutoTokenizer.from_pretrained("gpt2"), read_tokenizer("gpt2")
    (ids,) = ours.encode([AWKWARD])
    assert (ids.tolist(), ours.eos, ours.size) == (oracle.encode(AWKWARD), oracle.eos_token_id, len(oracle))
    assert ours.token_bytes[ids].sum() == len(AWKWARD.encode())
