"""MaxText, from a `jaxmaxtext_*` config of either layout."""

import math
import shlex
from typing import Any

import yaml

from maxtrn.errors import InputError
from maxtrn.tools.validate.documents import Block
from maxtrn.tools.validate.frameworks.base import (
    DEFAULT_CELL,
    Framework,
    Place,
    ResumePlan,
    Translation,
    Trial,
    downloading,
    prepending,
    writing,
)
from maxtrn.tools.validate.frameworks.models import model_and_precision
from maxtrn.tools.validate.gates.thresholds import dimensions

_ROOT = "/workspace/maxtext"
_SCRIPTS = [f"{_ROOT}/src/maxtext/trainers/pre_train/train.py", f"{_ROOT}/src/MaxText/train.py"]
_MODULE = "maxtext.trainers.pre_train.train"
# Left on, as they are by default, these look for Google's cloud.
_NO_CLOUD = {"enable_goodput_recording": False, "monitor_goodput": False}
_NCCL = {
    **{"ib_hca": "NCCL_IB_HCA", "ib_hca_list": "NCCL_IB_HCA_LIST", "socket_ifname": "NCCL_SOCKET_IFNAME"},
    **{"gloo_socket_ifname": "GLOO_SOCKET_IFNAME"},
}
_JOINING = {
    "coordinator_port": "JAX_COORDINATOR_PORT",
    "initialization_timeout_seconds": "JAX_DISTRIBUTED_INITIALIZATION_TIMEOUT_SECONDS",
    "heartbeat_timeout_seconds": "JAX_DISTRIBUTED_HEARTBEAT_TIMEOUT_SECONDS",
}
# MaxText's key -> ours, and the value in its base.yml.
_SIZES = {
    **{"base_num_decoder_layers": ("layers", 16), "base_emb_dim": ("width", 2048), "head_dim": ("head_dim", 128)},
    **{"base_num_query_heads": ("heads", 16), "base_num_kv_heads": ("kv_heads", 16)},
    **{"base_mlp_dim": ("mlp_width", 7168), "vocab_size": ("vocab_size", 32_000)},
}
_OPTIMIZER = {
    **{"learning_rate": ("lr", 3e-5), "learning_rate_final_fraction": ("min_lr_ratio", 0.1)},
    **{"adam_b1": ("beta1", 0.9), "adam_b2": ("beta2", 0.95), "adam_eps": ("eps", 1e-8)},
    **{"adam_weight_decay": ("weight_decay", 0.1), "gradient_clipping_threshold": ("clip_norm", 1.0)},
}
_AXES = {"fsdp": "fsdp", "tensor": "tensor", "context": "context", "pipeline": "stage", "expert": "expert"}


class MaxText(Framework):
    name, title = "jaxmaxtext", "MaxText"
    marks = ("training.maxtext_config", "train_params.maxtext_config")

    def __init__(self, config: Block, distributed: bool) -> None:
        super().__init__(config, distributed)
        later = "train_params" in config
        self._own = own = config.block("train_params" if later else "training")
        self._base = own.mapping("maxtext_config")
        self._scripts = own.names("train_script_paths") or [*own.names("train_script"), *_SCRIPTS]
        self._head, self._repository = "", own.text("hf_model_id", "")
        if later:
            sweep = {key: self._of_key(key) | config.block("sweeps").mapping(key) for key in config.mapping("sweeps")}
        else:
            sweep = self._read_training(own)
        trials = {key: self._trial(key, overrides) for key, overrides in (sweep or {DEFAULT_CELL: {}}).items()}
        self.choose(trials, self.checks, "runs" if later else "enabled_sweep_list")
        self.model = own.text("model_id", "") or config.block("model").text("id", "")
        self.model = self.model or str(self._base.get("model_name", "default"))
        self._xla_flags = " ".join(f"--{name}={value}" for name, value in own.texts("xla_flags").items())

    def _read_training(self, training: Block) -> dict[str, dict[str, Any]]:
        """The first layout, which keeps everything in `training`. Returns its sweep."""
        if training.flag("distributed", self.distributed) != self.distributed:
            other = f"{self.name}_{'single' if self.distributed else 'distributed'}"
            raise InputError(f"{training.source} is a config for {other}, by training.distributed. Run that suite.")
        self.checks = self.network = training
        self.devices_per_host = self.config.whole("gpus_per_node", training.whole("gpus_per_node", 8))
        tokenizer, joining = training.block("tokenizer"), training.block("jax_distributed")
        self._repository, self._head = tokenizer.text("hf_model_id", ""), joining.text("coordinator_ip", "")
        self._base |= {"steps": training.whole("steps", 30)}
        self._base |= {"enable_checkpointing": training.flag("enable_checkpointing", False)}
        self._base |= {"tokenizer_path": path} if (path := tokenizer.text("tokenizer_path", "")) else {}
        self.env |= training.texts("env_vars") | joining.variables(_JOINING) | training.block("nccl").variables(_NCCL)
        cells = [(cell.text("name"), cell.mapping("maxtext_overrides")) for cell in training.blocks("sweeps")]
        if len(dict(cells)) < len(cells):
            raise InputError(f"{training.source} has two of training.sweeps with one name. Change or remove one.")
        return dict(cells)

    def _of_key(self, key: str) -> dict[str, Any]:
        """What a key such as `BS=4,PRECISION=FP8,SL=8192` sets."""
        parts = Block(dimensions(key), f"{self.config.source}, cell {key}")
        found: dict[str, Any] = {"per_device_batch_size": parts.number("BS")} if "BS" in parts else {}
        found |= {"max_target_length": parts.whole("SL")} if "SL" in parts else {}
        if "PRECISION" in parts:
            # AMD's third generation has its own kind of FP8.
            fp8 = "nanoo_fp8" if self.config.text("gpu_name", "").lower()[:4] in ("mi30", "mi32", "mi3x") else "fp8"
            found["quantization"] = parts.choice("PRECISION", {"BF16": "", "FP8": fp8})
        return found

    def _trial(self, key: str, overrides: dict[str, Any]) -> Trial:
        trial = Trial(key, 0, {"enable_checkpointing": False, **self._base, **overrides})
        return trial.changed(self.params(trial).whole("steps", 30))

    def smoke(self) -> Trial:
        block, first = self.config.block("smoke"), self.trials[0]
        # Never larger than the cell itself, which may have been made to fit a small machine.
        length = min(block.whole("max_target_length", 2048), self.params(first).whole("max_target_length", 2048))
        small = {"per_device_batch_size": block.number("per_device_batch_size", 1), "max_target_length": length}
        return first.changed(block.whole("steps", 5 if "smoke" in self.config else 10), **small, quantization="")

    def tokenizer_script(self) -> str | None:
        is_read = any(trial.params.get("dataset_type", "synthetic") != "synthetic" for trial in self.trials)
        if not (is_read and self._repository and (folder := self._base.get("tokenizer_path"))):
            return None
        files = ("*token*", "config.json", "vocab.*", "merges.txt")
        return "\n".join([*self.prologue(), downloading(self._repository, str(folder), *files)])

    def resume_trials(self, plan: ResumePlan, folder: str) -> tuple[Trial, Trial]:
        saving = {"enable_checkpointing": True, "async_checkpointing": False, "checkpoint_period": plan.save_step}
        shared = {**saving, "learning_rate_schedule_steps": plan.trial.steps, "base_output_directory": folder}
        return plan.trial.changed(plan.first_steps, **shared), plan.trial.changed(plan.trial.steps, **shared)

    def script(self, trial: Trial, place: Place) -> str:
        settings = {"base_config": "base.yml", **_NO_CLOUD, "base_output_directory": place.folder, **trial.params}
        if place.hosts == 1 and not str(settings.get("hardware")).startswith("gpu"):
            settings.setdefault("skip_jax_distributed_system", True)  # Or JAX asks a cloud's metadata server for peers.
        settings |= {"run_name": "validation", "steps": trial.steps}
        variables = {
            "JAX_COORDINATOR_IP": place.head if self._head.lower() in ("", "auto") else self._head,
            "JAX_COORDINATOR_PORT": self.env.get("JAX_COORDINATOR_PORT", "12346"),
            **{"NNODES": place.hosts, "NODE_RANK": place.rank, "JAX_PROCESS_INDEX": place.rank},
            **({"XLA_FLAGS": self._xla_flags} if self._xla_flags else {}),
            **({"HF_HOME": home} if (home := self.paths.text("models_dir", "")) else {}),
            **({} if place.hosts > 1 else {"NCCL_IB_DISABLE": 1}),
            "DECOUPLE_GCLOUD": self.env.get("DECOUPLE_GCLOUD", "TRUE"),
        }
        path = f"{place.folder}/maxtext.yml"
        return "\n".join(
            [
                *self.prologue(**variables),
                writing(path, yaml.safe_dump(settings, sort_keys=False)),
                prepending("LD_LIBRARY_PATH", "/opt/rocm/lib"),
                f"if [ -d {_ROOT} ]; then cd {_ROOT}; {prepending('PYTHONPATH', _ROOT)}; fi",
                f"for script in {shlex.join(self._scripts)}; do",
                f'    if [ -f "$script" ]; then exec python "$script" {shlex.quote(path)}; fi',
                "done",
                f"exec python -m {_MODULE} {shlex.quote(path)}",
            ]
        )

    def translate(self, trial: Trial) -> Translation:
        params = self.params(trial)
        name = params.text("model_name", "default")
        is_open = name == "default"
        settings, refusals = model_and_precision("tiny" if is_open else name, _precision(params))
        for theirs, (ours, default) in _SIZES.items():
            if is_open or theirs in params:
                settings[f"model.{ours}"] = params.whole(theirs, default)
        for theirs, (ours, number) in _OPTIMIZER.items():
            settings[f"optimizer.{ours}"] = params.number(theirs, number)
        for theirs, ours in _AXES.items():
            inside = params.whole(f"ici_{theirs}_parallelism", -1 if ours == "fsdp" else 1, least=-1)
            across = params.whole(f"dcn_{theirs}_parallelism", 1, least=-1)
            settings[f"mesh.{ours}"] = max(-1, inside * across) if min(inside, across) > 0 else -1
        policy, rows = params.text("remat_policy", "full"), params.number("per_device_batch_size", 12)
        # A replica that spans several devices takes the rows of them all at once.
        spans = math.prod(max(1, settings[f"mesh.{axis}"]) for axis in ("tensor", "context"))
        passes = params.whole("gradient_accumulation_steps", 1)
        settings |= {
            "data.seq_len": params.whole("max_target_length", 2048),
            "data.micro_batch_size": max(1, round(rows * spans)) if passes > 1 else None,
            "train.remat": policy if policy in ("none", "full") else "selective",
            "optimizer.warmup_steps": int(params.number("warmup_steps_fraction", 0.1) * trial.steps),
        }
        params.skip("steps", "base_config", "override_model_config", "ici_data_parallelism", "dcn_data_parallelism")
        return Translation(settings, rows * passes, params.unread() + ["xla_flags"] * bool(self._xla_flags), refusals)


def _precision(params: Block) -> str:
    dtype, weights = params.text("dtype", "bfloat16"), params.text("weight_dtype", "float32")
    if quantization := params.text("quantization", ""):
        return "fp8" if quantization in ("fp8", "nanoo_fp8", "fp8_gpu", "fp8_nanoo") else quantization
    return {"float32": "fp32", "bfloat16": "bf16_sr" if weights == "bfloat16" else "bf16"}.get(dtype, dtype)
