"""`hf://datasets/...`, through the Hub's own client, against a hub on loopback."""

import json

import pytest

import maxtrn
from helpers import TEXTS, learning
from hub_server import hub  # noqa: F401
from token_data import corpus_of, documents_of

# ruff: noqa: F811

NAME = "hf://datasets/us/notes"


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def texts(address):
    corpus = corpus_of(address)
    return [corpus.tokenizer.decode(ids) for ids in documents_of(corpus.train)]


def test_a_split_is_found_by_its_files_names_and_no_other_is_downloaded(hub):
    shards = {f"data/train-0000{number}-of-00002.jsonl": lines(TEXTS[number * 5 :][:5]) for number in range(2)}
    hub.push({**shards, "data/test-00000-of-00001.jsonl": lines(TEXTS[10:12]), "README.md": b"A card."})
    assert texts(NAME) == TEXTS[:10] and sorted(hub.downloads) == list(shards)
    assert texts(f"{NAME}:test") == TEXTS[10:12]
    assert texts(f"{NAME}:train[3:7]") == TEXTS[3:7]
    assert texts(f"{NAME}:train[-20%:]+test[:1]") == TEXTS[8:11]


def test_a_config_is_as_the_card_lists_it(hub):
    configs = [{"config_name": name, "data_files": [{"split": "train", "path": f"{name}/*"}]} for name in ("en", "fr")]
    hub.push({"en/a.jsonl": lines(["Hello."]), "fr/a.jsonl": lines(["Salut."])}, configs)
    assert texts(f"{NAME}/fr") == texts(f"{NAME}/fr:train") == ["Salut."]
    for address, words in [
        (NAME, "has the configs 'en', 'fr'. Name one"),
        (f"{NAME}/de", "Its configs are 'en', 'fr'"),
        (f"{NAME}/en:dev", "has no split 'dev', only 'train'"),
        (f"{NAME}@absent/en", "no such dataset or revision"),
        ("hf://datasets/us/other", "no such dataset or revision"),
        ("hf://us/notes", "is not the address of a dataset"),
    ]:
        with pytest.raises(maxtrn.InputError, match=words):
            texts(address)


def test_a_run_keeps_its_revision_and_resumes_without_the_hub(hub, config, straight):
    commit = hub.push({"train.jsonl": lines(TEXTS)})
    steps = maxtrn.Trainer(config(f"data.train={NAME}")).steps()
    next(steps)
    steps.close()
    hub.push({"train.jsonl": lines(TEXTS[:9])})
    assert (texts(NAME), texts(f"{NAME}@{commit}")) == (TEXTS[:9], TEXTS)
    hub.commits.clear()
    trainer = maxtrn.Trainer(config(f"data.train={NAME}"))
    trainer.fit()
    assert trainer.config.data.train == f"{NAME}@{commit}"
    assert learning(trainer.config.run.dir) == learning(straight.config.run.dir)
