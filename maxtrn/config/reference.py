"""Prints `docs/config.md` from the schema."""

import dataclasses

from maxtrn.config.fields import DataSpec, Names, Options, PathName, Rules, kind_of
from maxtrn.config.presets import PRESETS, fill_sizes
from maxtrn.config.schema import SECTIONS, ModelConfig
from maxtrn.registry import Registry

_TYPES = {PathName: "path", DataSpec: "data", Names: "list", Options: "mapping"}
_INTRO = """\
# Config reference

<!-- Generated from maxtrn/config/schema.py by `make docs`. -->

A config is a Python file whose `get_config()` edits and returns `maxtrn.default_config()`.
`maxtrn config list` names the packaged recipes, `config copy NAME --output FILE` copies one, and
`config show CONFIG [overrides] [--json]` prints what a run would use. A path such as `configs/base.py` that is not in
the working directory means the packaged recipe of that name. A YAML of NxD Training, NeMo or Primus is
[a config too](migrating.md).

`--config.optimizer.lr=3e-4` and `optimizer.lr=3e-4` are the same override. `None` unsets a key. Lists and mappings are
JSON or Python literals; `model.options.depth=2` sets one entry of a mapping.

The last column says what happens when a key differs on a [rerun](training.md#rerunning-a-command).
"""


def _row(section: str, field: dataclasses.Field) -> str:
    rules: Rules = field.metadata["rules"]
    kind, _ = kind_of(field)
    default = {} if kind == Options else field.default
    names = rules.choices.built_in if isinstance(rules.choices, Registry) else rules.choices
    choices = f" One of {', '.join(f'`{name}`' for name in names)}." if names else ""
    cells = [f"`{section}.{field.name}`", _TYPES.get(kind) or kind.__name__, f"`{default!r}`"]
    return f"| {' | '.join([*cells, rules.doc + choices, rules.resume.value])} |"


def render() -> str:
    lines = [_INTRO]
    for name, section in SECTIONS.items():
        lines += [f"## {name}\n", f"{section.__doc__}\n", "| Key | Type | Default | Meaning | Change |"]
        lines += ["|---" * 5 + "|", *(_row(name, field) for field in dataclasses.fields(section)), ""]
    columns = (
        "name",
        "layers",
        "width",
        "heads",
        "kv_heads",
        "mlp_width",
        "vocab_size",
        "rope_theta",
        "experts",
        "tie_embeddings",
    )
    lines += ["## Model presets\n", f"| {' | '.join(columns)} | family |", "|---" * (len(columns) + 1) + "|"]
    for name in PRESETS:
        model = fill_sizes(ModelConfig(name=name))
        sizes = (*(getattr(model, column) for column in columns), PRESETS[name][0])
        lines.append(f"| {' | '.join('tokenizer' if size is None else str(size) for size in sizes)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(render())
