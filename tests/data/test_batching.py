"""The order of rows against grain's, and fine-tuning rows against a construction that goes token by token."""

import itertools

import numpy as np
import pytest
from grain.experimental import index_shuffle

import maxtrn
from maxtrn.data.batching.batch import MISMATCHED, batch_shapes
from maxtrn.data.batching.judged_rows import survey
from maxtrn.data.batching.shuffling import Shuffle
from maxtrn.data.corpus import prepare
from maxtrn.data.loader import rows_of
from maxtrn.pretrained.resolving import resolve
from maxtrn.registry import Rows
from tuning import write_rows

SEQ_LEN = 48
KINDS = {"sft": Rows.CHAT, "dpo": Rows.PAIRS, "kto": Rows.FEEDBACK, "reward": Rows.COMPARISONS}


@pytest.mark.parametrize("count", [1, 2, 80, 257, 5000, 2**16 - 1, 2**16, 2**16 + 1])
def test_each_epoch_has_grains_order(count):
    """Stored runs resume in this order. The second seed passes 2 ** 32 in its second epoch."""
    positions = sorted({0, count - 1, *range(0, count, 1 + count // 50)})
    for seed in (12345, 2**32 - 1):
        shuffle = Shuffle(count, seed)
        for epoch in (0, 1):
            expected = [index_shuffle(position, count - 1, (seed + epoch) % 2**32, 4) for position in positions]
            assert [shuffle.row(epoch, position) for position in positions] == expected


def example_row(objective, number):
    prompt = f"{number}?" + "p" * (number % 11)
    reply = "r" * (1 + number * 7 % 41)
    if objective in ("sft", "kto"):
        return {"prompt": prompt, "completion": reply} | ({"label": number % 3 > 0} if objective == "kto" else {})
    pair = {"prompt": prompt, "chosen": reply, "rejected": "n" * (1 + number % 5)}
    return pair | ({"margin": number / 4} if objective == "reward" else {})


def plain_row(texts):
    """Each text is a list of (id, mark)."""
    places = [
        (token, target, position, segment, mark)
        for segment, text in enumerate(texts)
        for position, ((token, _), (target, mark)) in enumerate(itertools.pairwise(text))
    ]
    places += [(0, 0, 0, -1, 0)] * (SEQ_LEN - len(places))
    return dict(zip(("tokens", "targets", "positions", "segments", "replies"), zip(*places, strict=True), strict=True))


def texts_of(example):
    return [list(zip(ids.tolist(), marks.tolist(), strict=True)) for ids, marks in example.sides()]


def expected_row(objective, rows, index, places):
    members = rows.members(index)
    examples = [rows.examples[member] for member in members]
    texts = [text for example in examples for text in texts_of(example)]
    empty = places - len(examples)
    weights = [rows.weight] * len(examples) + [0] * empty
    values = [example.value for example in examples] + [0] * empty
    if objective == "reward":  # Every token is read, but for a last EOS. A token is added to be the last target.
        read = [text[:-1] if text[-1][0] == rows.tokenizer.eos else text for text in texts]
        row = plain_row([[*text, (0, 0)] for text in read])
        return row | {"margins": values, "weights": weights}
    row = plain_row(texts)
    if objective == "sft":
        sizes = [int(target < 256) for target in row["targets"]]
        return row | {"weights": [mark * rows.weight for mark in row["replies"]], "target_bytes": sizes}
    if objective == "dpo":
        scores = [rows.examples.scores[rows.examples.chosen[member]] for member in members]
        return row | {"weights": weights, "reference": scores + [(0, 0)] * empty}
    others = [texts_of(rows.examples[partner])[0] for partner in survey(rows.examples).partners[members]]
    mismatched = [
        ([token for token in text if not token[1]] + [token for token in other if token[1]])[: SEQ_LEN + 1]
        for text, other in zip(texts, others, strict=True)
    ]
    row |= {MISMATCHED + name: numbers for name, numbers in plain_row(mismatched).items()}
    return row | {"labels": values, "weights": weights}


@pytest.mark.parametrize("pack", ["true", "false"])
@pytest.mark.parametrize("objective", KINDS)
def test_fine_tuning_rows_equal_a_plain_construction(objective, pack, tmp_path):
    """The examples are in two files, some are held out and some cut short, and the last row is all padding."""
    for file in range(2):
        write_rows(tmp_path / f"{file}.jsonl", [example_row(objective, 30 * file + number) for number in range(30)])
    overrides = [f"data.train={tmp_path}/*.jsonl", f"data.cache_dir={tmp_path}/cache", f"train.objective={objective}"]
    overrides += [f"data.seq_len={SEQ_LEN}", f"data.pack={pack}", "data.overlong=truncate", "data.holdout=0.2"]
    corpus = prepare(resolve(maxtrn.load_config("base", overrides)))
    rows = rows_of(corpus.train[0], corpus.tokenizer, corpus.config, weight=0.5)
    assert len(rows.examples) < 60 and (len(rows) < len(rows.examples)) == (pack == "true")
    if rows.examples.paired:
        rows.examples.scores[:] = np.arange(120).reshape(60, 2)

    indexes = range(len(rows) + 1)
    batch = rows.batch([rows[index] for index in indexes])
    shapes = batch_shapes(KINDS[objective], len(indexes), SEQ_LEN)
    assert {name: (array.shape, array.dtype) for name, array in batch.items()} == shapes
    expected = [expected_row(objective, rows, index, batch["weights"].shape[1]) for index in indexes]
    for name, array in batch.items():
        assert array.flags.writeable
        np.testing.assert_array_equal(array, [row[name] for row in expected], err_msg=name)
