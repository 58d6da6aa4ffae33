"""Gives a config the mesh that its recipe has for the kind of machine at hand."""

import dataclasses

from maxtrn.config.checking import check_section
from maxtrn.config.schema import Config

_GPU_VENDORS = ("cuda", "rocm")


def for_vendor(config: Config, vendor: str) -> Config:
    """Return `config` as it runs on the chips of `vendor`: `neuron`, `cuda`, `rocm` or `cpu`."""
    if vendor not in _GPU_VENDORS or not config.mesh.on_gpus:
        return config
    changes = {name: value for name, value in config.mesh.on_gpus.items() if f"mesh.{name}" not in config.given}
    return dataclasses.replace(config, mesh=check_section("mesh", {**vars(config.mesh), **changes, "on_gpus": {}}))
