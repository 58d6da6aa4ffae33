"""Aorta, AMD's benchmark of overlap, from its YAML or its JSON config."""

import shlex
from pathlib import Path
from typing import Any

from maxtrn.config.dialects.yaml_files import leaves, read_tree
from maxtrn.tools.validate.documents import Block
from maxtrn.tools.validate.frameworks.base import DEFAULT_CELL, Framework, Place, Translation, Trial, prepending

# Of its profile_overlap_2gpu.yaml, for when the file that a config names is not on this machine.
_USUAL = {
    **{"training.max_steps": 12, "training.batch_size": 32, "training.gradient_accumulation": 4},
    **{"training.mixed_precision": "bf16", "optimizer.lr": 2e-4, "scheduler.warmup_steps": 5},
    **{"model.num_layers": 12, "model.model_dim": 1024, "model.num_heads": 16, "model.mlp_hidden_dim": 4096},
    **{"dataset.sequence_length": 128, "profiling.wait": 1, "profiling.warmup": 2, "profiling.active": 4},
}
_WHOLE = {
    **{"model.num_layers": "model.layers", "model.model_dim": "model.width", "model.num_heads": "model.heads"},
    **{"model.mlp_hidden_dim": "model.mlp_width", "dataset.sequence_length": "data.seq_len"},
    **{"training.batch_size": "data.micro_batch_size", "profiling.active": "train.profile_steps"},
}


class Aorta(Framework):
    name, title = "aorta", "Aorta"
    marks = ("aorta_path", "base_config", "training_overrides")

    def __init__(self, config: Block, distributed: bool) -> None:
        super().__init__(config, distributed)
        self._several = config.block("multi_node")
        self.env |= config.texts("environment") | self._several.texts("extra_env")
        self.path, self.mount = config.text("aorta_path", ""), config.text("container_mount_path", "/mnt")
        self.root = self.mount  # The runner puts `path` here when there is no container.
        self._base = config.text("base_config", "config/profile_overlap_2gpu.yaml")
        self._overrides = dict(leaves(config.mapping("training_overrides")))
        file = Path(self.path, self._base)
        known = dict(leaves(read_tree(file))) if self.path and file.is_file() else {}
        trial = Trial(DEFAULT_CELL, 0, _USUAL | {key: known[key] for key in _USUAL if key in known} | self._overrides)
        self.declared = self.trials = [trial.changed(self.params(trial).whole("training.max_steps"))]
        self.model = config.block("model").text("id", "") or Path(self._base).stem

    def container(self) -> dict[str, Any]:
        """The YAML's `docker` block, as the JSON's `container`."""
        docker = self.config.block("docker")
        arguments = {"network": docker.text("network_mode", "host"), "privileged": docker.flag("privileged", True)}
        arguments |= {"shm_size": docker.text("shm_size", "17G"), "volumes": [f"{self.path}:{self.mount}"]}
        name, runtime = docker.text("container_name", "aorta-benchmark"), {"name": "docker", "args": arguments}
        return {"lifetime": "per_run", "image": docker.text("image"), "name": name, "runtime": runtime}

    def build_script(self) -> str:
        """Bash that clones Aorta and builds RCCL, as far as the config asks for that."""
        root, lines = shlex.quote(self.root), self.prologue()
        if self.config.flag("aorta_auto_clone", False):
            url = shlex.quote(self.config.text("aorta_clone_url"))
            lines.append(f'if [ -z "$(ls -A {root} 2>/dev/null)" ]; then git clone -- {url} {root}; fi')
        absent = shlex.quote(f"{self._base} is not in {self.path}. Set aorta_path, or aorta_auto_clone.")
        lines.append(f"test -f {root}/{shlex.quote(self._base)} || {{ echo {absent}; exit 1; }}")
        if not self.config.flag("skip_rccl_build", True):
            lines.append(f"bash {root}/{shlex.quote(self.config.text('build_script', 'scripts/build_rccl.sh'))}")
        return "\n".join(lines)

    def script(self, trial: Trial, place: Place) -> str:
        # Its own folder for this run, so that no earlier run's traces can be taken for this one's.
        overrides = {**self._overrides, "training.output_dir": f"{place.folder}/node{place.rank}"}
        # The flag takes them all at once: given twice, it keeps only the second.
        more = [*self._several.names("extra_train_args"), "--override", *(f"{k}={v}" for k, v in overrides.items())]
        base, rccl = f"{self.root}/{self._base}", self.config.block("rccl").text("build_path", f"{self.root}/rccl")
        if place.hosts == 1:
            command = ["bash", self.config.text("experiment_script", "scripts/launch_rocm.sh"), base]
        else:
            command = [
                *("torchrun", f"--nnodes={place.hosts}", f"--node_rank={place.rank}"),
                f"--nproc_per_node={self.devices_per_host}",
                f"--master_addr={self._several.text('master_addr', '') or place.head}",
                f"--master_port={self._several.whole('master_port', 29500)}",
                *self._several.names("extra_torchrun_args"),
                *(self._several.text("train_script", "train.py"), "--config", base),
            ]
        return "\n".join(
            [
                *self.prologue(NPROC=self.devices_per_host, rccl_path=rccl),
                prepending("LD_LIBRARY_PATH", f"{rccl}/build/release", "/opt/rocm/lib"),
                shlex.join(["cd", self.root]),
                shlex.join(["exec", *command, *more]),
            ]
        )

    def translate(self, trial: Trial) -> Translation:
        params = self.params(trial)
        settings: dict[str, Any] = {ours: params.whole(theirs) for theirs, ours in _WHOLE.items()}
        start = 1 + params.whole("profiling.wait", least=0) + params.whole("profiling.warmup", least=0)
        if start + settings["train.profile_steps"] - 1 > params.whole("training.max_steps"):
            raise params.refuse("training.max_steps", "no less than profiling's wait, warmup and active together")
        settings |= {
            "train.precision": params.choice("training.mixed_precision", {"bf16": "bf16", "none": "fp32"}),
            **{"train.profile_start": start, "mesh.fsdp": -1, "optimizer.lr": params.number("optimizer.lr")},
            "optimizer.warmup_steps": params.whole("scheduler.warmup_steps", least=0),
        }
        rows = settings["data.micro_batch_size"] * params.whole("training.gradient_accumulation")
        return Translation(
            settings, rows, ["its ranking model (a decoder of the same size stands in)", *params.unread()]
        )
