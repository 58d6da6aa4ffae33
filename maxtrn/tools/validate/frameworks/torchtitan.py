"""TorchTitan 0.2, which is the last to read TOML, from a `torchtitan_*` config."""

import json
import re
import shlex
from typing import Any, ClassVar

from maxtrn.errors import InputError
from maxtrn.tools.validate.documents import Block
from maxtrn.tools.validate.frameworks.base import Place, Translation, Trial, downloading, prepending, writing
from maxtrn.tools.validate.frameworks.models import model_and_precision
from maxtrn.tools.validate.frameworks.torchrun import Torchrun

_DEGREES = {
    **{"data_parallel_shard_degree": "fsdp", "tensor_parallel_degree": "tensor", "expert_parallel_degree": "expert"},
    **{"pipeline_parallel_degree": "stage", "context_parallel_degree": "context"},
}
_MODES = {mode: mode for mode in ("none", "selective", "full")}


class TorchTitan(Torchrun):
    name, title = "torchtitan", "TorchTitan"
    marks = ("model_params.hf_model_name", "train_params.hf_model_name", "config.torchtitan_root")
    defaults: ClassVar[dict[str, Any]] = {
        **{"micro_batch_size": 1, "global_batch_size": 32, "precision": "bf16", "sequence_length": 8192},
        **{"lr": 3e-4, "warmup_steps": 200, "activation_checkpointing": "selective"},
        **dict.fromkeys(_DEGREES, 1),
        "data_parallel_shard_degree": -1,
    }

    def __init__(self, config: Block, distributed: bool) -> None:
        super().__init__(config, distributed)
        self._root = self.paths.text("torchtitan_root", "/workspace/Primus/third_party/torchtitan")
        own = f"{self.paths.text('data_cache_dir', f'{self._root}/assets/hf')}/{self.model}"
        self._assets = self.params(self.trials[0]).text("hf_assets_path", own)

    def _speaking_rank(self, trial: Trial, hosts: int) -> int:
        """Only the last stage of a pipeline knows the loss."""
        stages = self.params(trial).whole("pipeline_parallel_degree")
        return hosts * self.devices_per_host // stages * (stages - 1)

    def speaker(self, trial: Trial, hosts: int) -> int:
        return self._speaking_rank(trial, hosts) // self.devices_per_host

    def tokenizer_script(self) -> str:
        repository = self.params(self.trials[0]).text("hf_model_name")
        command = downloading(
            repository, self._assets, "tokenizer*", "special_tokens_map.json", "vocab.*", "merges.txt"
        )
        return "\n".join([*self.prologue(), shlex.join(["cd", self._root]), command])

    def job_config(self, trial: Trial, folder: str) -> dict[str, dict[str, Any]]:
        """The tables of the TOML file."""
        params = self.params(trial)
        name = re.fullmatch(r"(llama3|qwen3|deepseek_v3)(?:_\d)?_([\d.]+b|debugmodel)", self.model.lower())
        if not name:
            raise InputError(
                f"{params.source}: TorchTitan has no model {self.model}. Name one of llama3, qwen3 or deepseek_v3 "
                "with its size, as in llama3_1_8b."
            )
        fp8 = params.choice("precision", {"bf16": False, "fp8": True})
        precompute = "precompute_float8_dynamic_scale_for_fsdp"
        return {
            "job": {"dump_folder": folder},
            "metrics": {"log_freq": 1},
            "model": {
                **{"name": name[1], "flavor": re.sub("b$", "B", name[2]), "hf_assets_path": self._assets},
                # Without its converter the table below does nothing, and an FP8 cell would train in bf16.
                "converters": ["quantize.linear.float8"] * fp8,
            },
            "quantize.linear.float8": {
                **{"enable_fsdp_float8_all_gather": fp8, precompute: params.flag(precompute, False) and fp8},
                "filter_fqns": ["output"],
            },
            "training": {
                **{"dataset": params.text("dataset", "c4"), "steps": trial.steps, "dtype": "bfloat16"},
                **{"local_batch_size": params.whole("micro_batch_size"), "seq_len": params.whole("sequence_length")},
                "global_batch_size": params.whole("global_batch_size"),
            },
            "optimizer": {"lr": params.number("lr")},
            "lr_scheduler": {"warmup_steps": params.whole("warmup_steps", least=0)},
            "parallelism": {
                **{degree: params.whole(degree, least=-1) for degree in _DEGREES},
                "enable_async_tensor_parallel": params.flag("enable_async_tensor_parallel", False),
            },
            "activation_checkpoint": {"mode": params.choice("activation_checkpointing", _MODES)},
            "compile": {"enable": params.flag("compile", False)},
            "comm": {"init_timeout_seconds": 3600},
        }

    def script(self, trial: Trial, place: Place) -> str:
        tables, path = self.job_config(trial, place.folder), f"{place.folder}/torchtitan.toml"
        # For these values, JSON is TOML.
        lines = [
            line
            for table, values in tables.items()
            for line in (f"[{table}]", *(f"{key} = {json.dumps(x, ensure_ascii=False)}" for key, x in values.items()))
        ]
        flags = {
            **{"nnodes": place.hosts, "node_rank": place.rank, "nproc_per_node": self.devices_per_host},
            **{"master_addr": self.head(place), "master_port": self.env.get("MASTER_PORT", "29500")},
            **{"role": "rank", "tee": 3},
            "local-ranks-filter": self._speaking_rank(trial, place.hosts) % self.devices_per_host,
        }
        command = ["exec", "torchrun", *(f"--{name}={value}" for name, value in flags.items())]
        return "\n".join(
            [
                *self.prologue(HSA_FORCE_FINE_GRAIN_PCIE=1, PYTORCH_HIP_ALLOC_CONF="expandable_segments:True"),
                writing(path, "\n".join(lines) + "\n"),
                prepending("PYTHONPATH", self._root),
                shlex.join(["cd", self._root]),
                shlex.join([*command, "--module", "torchtitan.train", "--job.config_file", path]),
            ]
        )

    def translate(self, trial: Trial) -> Translation:
        params = self.params(trial)
        precision = params.text("precision")
        # With `dtype = "bfloat16"` its weights are bf16 too.
        settings, refusals = model_and_precision(params.text("model_name"), re.sub("(?i)^bf16$", "bf16_sr", precision))
        mesh = {f"mesh.{axis}": params.whole(degree, least=-1) for degree, axis in _DEGREES.items()}
        if mesh["mesh.fsdp"] > 0:  # Its experts borrow the shards' devices, where ours have their own.
            mesh["mesh.fsdp"] = max(1, mesh["mesh.fsdp"] // max(1, mesh["mesh.expert"]))
        settings |= self.batch_settings(params) | mesh
        settings |= {
            "mesh.sequence_parallel": mesh["mesh.tensor"] > 1,
            "train.remat": params.choice("activation_checkpointing", _MODES),
            "optimizer.lr": params.number("lr"),
            "optimizer.warmup_steps": min(params.whole("warmup_steps", least=0), trial.steps),
            **{"optimizer.schedule": "linear", "optimizer.min_lr_ratio": 0.0},
        }
        return Translation(settings, None, params.unread(), refusals)
