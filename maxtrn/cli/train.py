"""`maxtrn train`."""

import argparse
import time

from maxtrn.cli.arguments import add_config, printable, read_config
from maxtrn.cli.job import process_count
from maxtrn.config.layouts import check_layout
from maxtrn.errors import EXIT_STOPPED

add_arguments = add_config


def run(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    config = read_config(arguments)
    # What can be refused without the device count is refused before JAX loads.
    check_layout(config, config.mesh.cpu_devices and config.mesh.cpu_devices * process_count())
    from maxtrn.training.trainer import Trainer

    trainer = Trainer(config)
    trainer.startup_seconds = time.monotonic() - started  # With the time that loading JAX took.
    result = trainer.fit()
    if result.interrupted:
        return EXIT_STOPPED
    train, sample = config.train, None
    # A model of random ids, or of an unknown tokenizer's, has no text to show.
    writes_text = trainer.setup.model.module_type.causal and not trainer.corpus.labels
    largest = [file.footer.largest_id for part in trainer.corpus.train for file in part.files]
    if train.sample_tokens and writes_text and any(token < trainer.corpus.tokenizer.size for token in largest):
        is_chat = any(file.footer.templated for file in trainer.corpus.files)
        prompt = [{"role": "user", "content": train.sample_prompt}] if is_chat else train.sample_prompt
        sample = "\n" * is_chat + trainer.generate(prompt, train.sample_tokens, seed=config.run.seed)
    if not trainer.directory.writes:
        return 0
    figures = {"Training loss": result.loss, "Validation loss": result.val_loss, "Bits per byte": result.val_bpb}
    figures |= {name: trainer.progress.validation.get(f"val_{name.lower()}") for name in ("Accuracy", "F1", "Margin")}
    for name, value in figures.items():
        if value is not None:
            print(f"{name}: {value:.4f}")
    if train.budget_seconds:
        charged, free = result.train_seconds, trainer.progress.free_seconds
        print(f"Time: {charged:.2f} s of {train.budget_seconds:g} for {result.steps:,} steps, after {free:.1f} s free")
    if sample is not None:
        print(f"Sample:\n{printable(train.sample_prompt + sample)}\n")
    print(f"Run directory: {printable(str(result.run_dir))}")
    return 0
