"""`maxtrn train`."""

import argparse
import time
from typing import TYPE_CHECKING

from maxtrn.cli.arguments import add_config, printable, read_config
from maxtrn.cli.job import process_count
from maxtrn.config.layouts import check_layout
from maxtrn.config.schema import Config
from maxtrn.errors import EXIT_STOPPED, InputError, MaxtrnError
from maxtrn.hardware import watchdog
from maxtrn.logs import log

if TYPE_CHECKING:
    from maxtrn.training.run.progress import Result
    from maxtrn.training.trainer import Trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--compile-only", action="store_true", help="fill the token and compile caches for this run, and take no step"
    )


def run(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    with watchdog.watching():
        config = read_config(arguments)
        # What can be refused without the device count is refused before JAX loads.
        if not config.mesh.on_gpus:
            check_layout(config, config.mesh.cpu_devices and config.mesh.cpu_devices * process_count())
        if arguments.compile_only:
            return _compile_only(config)
        from maxtrn.training.trainer import Trainer

        trainer = Trainer(config)
        trainer.startup_seconds = time.monotonic() - started  # With the time that loading JAX took.
        result = trainer.fit()
        if result.interrupted:
            return EXIT_STOPPED
        sample = _sample(trainer)
    if trainer.directory.writes:
        _report(trainer, result, sample)
    return 0


def _compile_only(config: Config) -> int:
    if not config.run.compile_cache:
        raise InputError("--compile-only has nowhere to keep its work with run.compile_cache=false. Remove that.")
    from maxtrn.training.compile_cache import fill_compile_cache

    trainer, cache = fill_compile_cache(config)
    _sample(trainer)
    if trainer.directory.writes:
        print(f"Compile cache: {printable(cache)}")
    return 0


@watchdog.phase("compile")
def _sample(trainer: "Trainer") -> str | None:
    train = trainer.config.train
    corpus = trainer.corpus
    # A model of random ids, or of an unknown tokenizer's, has no text to show.
    writes_text = trainer.setup.model.module_type.causal and not trainer.config.model.labels
    largest = [file.footer.largest_id for part in corpus.train for file in part.files]
    if not (train.sample_tokens and writes_text and any(token < corpus.tokenizer.size for token in largest)):
        return None
    is_chat = any(file.footer.templated for file in corpus.files)
    prompt = [{"role": "user", "content": train.sample_prompt}] if is_chat else train.sample_prompt
    from maxtrn.inference.generation_config import UNSUPPORTED

    try:
        text = trainer.generate(prompt, train.sample_tokens, seed=trainer.config.run.seed, ignore=list(UNSUPPORTED))
    except MaxtrnError as error:  # The run is finished and saved, whatever becomes of its sample.
        log.warning(f"There is no sample: {error}")
        return None
    return f"\n{text}" if is_chat else text


def _report(trainer: "Trainer", result: "Result", sample: str | None) -> None:
    from maxtrn.training.run.summaries import before_and_after

    train = trainer.config.train
    figures = {"Training loss": result.loss, "Validation loss": result.val_loss, "Bits per byte": result.val_bpb}
    if train.needs.rewards:  # Its loss says nothing of how well it has learned.
        figures = {"Validation reward": result.val_reward}
    validation = trainer.progress.final_validation
    figures |= {name: validation.get(f"val_{name.lower()}") for name in ("Accuracy", "F1", "Margin")}
    for name, value in figures.items():
        if value is not None:
            print(f"{name}: {value:.4f}")
    for line in before_and_after(trainer.progress, trainer.config):
        print(line)
    if train.budget_seconds:
        charged = result.train_seconds
        free = trainer.progress.free_seconds
        spent = f"{charged:.2f} s of {train.budget_seconds:g} for {result.steps:,} steps"
        print(f"Time: {spent}, after {free:.1f} s of start-up that was not charged")
    if sample is not None:
        print(f"Sample:\n{printable(train.sample_prompt + sample)}\n")
    print(f"Run directory: {printable(str(result.run_dir))}")
