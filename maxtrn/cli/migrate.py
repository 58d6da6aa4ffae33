"""`maxtrn migrate`."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path

from maxtrn.cli.arguments import add_overrides, printable, write_new
from maxtrn.config.checking import flatten
from maxtrn.config.dialects import report
from maxtrn.config.editable import default_config
from maxtrn.config.layouts import check_layout, nearest_layouts
from maxtrn.config.loading import load_foreign
from maxtrn.config.schema import Config
from maxtrn.errors import InputError
from maxtrn.hardware.chips import MACHINES
from maxtrn.hardware.environment import as_configured
from maxtrn.hardware.wiring import Wiring
from maxtrn.pretrained.resolving import resolve
from maxtrn.redaction import HIDDEN, known_keys, redact, redact_settings, secrets_in
from maxtrn.storage.files import to_json

_MORE = """more options:
  --accept KEYS    go on without these unsupported keys, which have commas between them; or all
  --primus FOLDER  the checkout that has a Primus file's presets; default: $PRIMUS_PATH, the one
                   that the file lies in, or else maxtrn's own table

train, plan, check and config show take the same file, overrides and two options."""
_ALWAYS_WRITTEN = (
    *("model.name", "data.seq_len", "data.batch_size", "optimizer.schedule"),
    *("optimizer.lr", "optimizer.warmup_steps", "train.eval_every"),  # Left out, these would be chosen to suit the job.
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _MORE
    parser.add_argument("config", metavar="FILE", help="a YAML of NxD Training, NeMo or Primus")
    add_overrides(parser, "the tool's own, as in trainer.max_steps=100 or --train_iters 100; or --config.KEY=VALUE")
    parser.add_argument("--output", metavar="RECIPE.py", help="the new file; without it, only the account is printed")
    parser.add_argument("--json", action="store_true", help="print the account as one JSON object")


def _routing_notes(config: Config, nodes: int) -> Iterator[str]:
    """For each Trainium instance that the job suits but whose chips cannot route its mesh: a mesh that they can."""
    for name in ("trn1.32xlarge", "trn2.48xlarge"):
        try:
            machine = as_configured(MACHINES[name], {}, config.mesh.neuron_cores)
            sizes = check_layout(config, devices := machine.devices * nodes)
        except InputError:
            continue  # The job is not for this instance, and `plan` and `check` would say why.
        wiring = Wiring.of(machine)
        if problem := wiring.layout_problem(sizes):
            routed = (layout for layout in nearest_layouts(config, devices) if wiring.routes(layout.sizes))
            # Memory is left to `plan`, because an estimate of it takes JAX and the model's vocabulary.
            if nearest := next(routed, None):
                problem += (
                    " `maxtrn plan` also weighs memory."
                    f" The nearest layout that routes, with the same batch: {nearest.overrides}"
                )
            yield problem


def _holds_known_key(value: object) -> bool:
    return redact(str(value), known_keys()) != str(value)


def _check_no_secret(settings: Mapping[str, object]) -> None:
    for key, value in settings.items():
        if any(secrets_in(value, key)) or _holds_known_key(value):
            raise InputError(
                f"{key} holds a secret, which would be written into the recipe. Leave it out, and then have the recipe "
                "read it from a variable, as os.environ[NAME]."
            )


def run(arguments: argparse.Namespace) -> None:
    if arguments.config.endswith(".py"):
        raise InputError(f"{arguments.config} is Python. Give a YAML of NxD Training, NeMo or Primus.")
    if arguments.output and not arguments.output.endswith(".py"):
        raise InputError(f"A recipe is a Python file, so end --output {arguments.output} with .py.")
    translation, config = load_foreign(arguments.config, arguments.overrides)
    settings = flatten(config.to_dict())
    defaults = flatten(default_config().to_dict())
    changed = {key: value for key, value in settings.items() if value != defaults[key] or key in _ALWAYS_WRITTEN}
    # The recipe may be for another machine, so the weights that it starts from are not opened.
    config.model.init_from = None
    translation.notes.extend(_routing_notes(resolve(config), translation.nodes))
    if arguments.output:
        _check_no_secret(changed)
        write_new(Path(arguments.output).expanduser(), report.recipe(translation, changed).encode())
    if arguments.json:
        shown = {key: HIDDEN if _holds_known_key(value) else value for key, value in redact_settings(changed).items()}
        account = {**report.as_json(translation), "settings": shown, "recipe": arguments.output}
        print(to_json(account, indent=2))
    else:
        print(printable(report.account(translation) + (f"\n\nWrote {arguments.output}" if arguments.output else "")))
