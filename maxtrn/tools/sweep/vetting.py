"""Checking trials before any is trained.

It happens in a process of its own, since a recipe or `model.init_from` may load JAX, and the devices are the runs'.
"""

import dataclasses
import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from maxtrn.config.checking import bpe_size
from maxtrn.config.layouts import check_layout
from maxtrn.config.loading import load_config
from maxtrn.config.presets import lookup
from maxtrn.config.schema import Config
from maxtrn.errors import InputError, MaxtrnError
from maxtrn.pretrained.resolving import resolve
from maxtrn.registry import MODELS, OBJECTIVES, OPTIMIZERS, SCHEDULES
from maxtrn.storage.files import fingerprint
from maxtrn.tools.sweep import tether
from maxtrn.tools.sweep.space import Settings, settings_of


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Why `maxtrn train` would refuse some overrides, or else what it would make of them."""

    refusal: str | None = None
    settings: Settings = dataclasses.field(default_factory=dict)
    run_dir: str = ""
    seed: int = 0
    validates: bool = False
    data: dict[str, str] = dataclasses.field(default_factory=dict)  # A digest of the files of each `data.*` setting.


def vet(recipe: str, trials: Sequence[Sequence[str]], *, until_sound: bool = False) -> list[Verdict]:
    """A verdict on each list of overrides, or with `until_sound` on those up to the first that is not refused."""
    request = json.dumps({"recipe": recipe, "trials": trials, "until_sound": until_sound})
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with tether.child("maxtrn.tools.sweep.vetting", [], None, **pipes) as process:
        answer, messages = process.communicate(request.encode())
    if process.returncode or not answer:
        said = messages.decode(errors="replace").strip()
        raise MaxtrnError(f"Reading {recipe} ended its process, with the status {process.returncode}.\n{said}".strip())
    return [Verdict(**fields) for fields in json.loads(answer)]


def _data_digests(config: Config, known: dict[str, Any]) -> dict[str, str]:
    from maxtrn.data.corpus import find_inputs
    from maxtrn.data.sources import cache_folder, file_digest
    from maxtrn.storage.buckets import described_copy
    from maxtrn.tokenizers.loading import read_tokenizer

    data = config.data
    reading = str((data.train, data.valid, data.format, data.options, data.tokenizer, data.tokenizer_pattern))
    if reading not in known:
        digests, has_text = {}, False
        for key, spec in (("data.train", data.train), ("data.valid", data.valid)):
            sources = [source for part in find_inputs(spec, key, data) for source in part.sources] if spec else []
            has_text |= bool(sources)
            if files := [file_digest(source.path, cache_folder(data)) for source in sources if source.path]:
                digests[f"{key}={spec}"] = fingerprint(files)
        if has_text and not (config.model.init_from or data.tokenizer == "bytes" or bpe_size(data.tokenizer)):
            read_tokenizer(described_copy(data.tokenizer, "data.tokenizer"), data.tokenizer_pattern)
        known[reading] = digests
    return known[reading]


def _judge(recipe: str, overrides: Sequence[str], known: dict[str, Any]) -> Verdict:
    editable = load_config(recipe, overrides)
    config = resolve(editable)
    check_layout(config, config.mesh.cpu_devices)
    for parts, name, options, key in (
        (MODELS, lookup(config.model.name)[0], config.model.options, "model.options"),
        (OBJECTIVES, config.train.objective, config.train.options, "train.options"),
        (OPTIMIZERS, config.optimizer.name, config.optimizer.options, "optimizer.options"),
        (SCHEDULES, config.optimizer.schedule, config.optimizer.schedule_options, "optimizer.schedule_options"),
    ):
        if options:
            parts.bind(name, options, key)
    validates = bool(config.data.valid or config.data.holdout)
    data = _data_digests(config, known)
    return Verdict(None, settings_of(editable), config.run.dir, config.run.seed, validates, data)


def _verdicts(recipe: str, trials: list[list[str]], until_sound: bool) -> Iterator[Verdict]:
    judge = functools.partial(_judge, recipe, known={})
    for overrides in trials:
        try:
            yield judge(overrides)
        except InputError as error:
            yield Verdict(str(error))
        else:
            if until_sound:
                return


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # A recipe may print.
        json.dump([vars(verdict) for verdict in _verdicts(**json.load(sys.stdin))], results)
