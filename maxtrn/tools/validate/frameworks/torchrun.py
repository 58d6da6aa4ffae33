"""What the configs of Megatron and TorchTitan share: their sweep, their network keys and their resume check."""

from typing import Any, ClassVar

from maxtrn.tools.validate.documents import Block
from maxtrn.tools.validate.frameworks.base import DEFAULT_CELL, Framework, Place, ResumePlan, Trial
from maxtrn.tools.validate.gates.thresholds import dimensions

_NETWORK = {
    **{"nccl_ib_hca_list": "NCCL_IB_HCA_LIST", "nccl_ib_hca": "NCCL_IB_HCA", "nccl_debug": "NCCL_DEBUG"},
    **{"nccl_socket_ifname": "NCCL_SOCKET_IFNAME", "gloo_socket_ifname": "GLOO_SOCKET_IFNAME"},
    **{"nccl_ib_gid_index": "NCCL_IB_GID_INDEX"},
}
_OF_KEY = {"MBS": "micro_batch_size", "GBS": "global_batch_size", "PRECISION": "precision"}
_LOOPBACK = ("", "auto", "localhost", "127.0.0.1")


class Torchrun(Framework):
    defaults: ClassVar[dict[str, Any]]
    relative_tolerance = True

    def __init__(self, config: Block, distributed: bool) -> None:
        super().__init__(config, distributed)
        self.later = "train_params" in config
        self.network = config if self.later else config.block("config")
        self.paths = self.paths if self.later else self.network
        variables = self.network.variables(_NETWORK)
        if "NCCL_IB_HCA_LIST" in variables:
            variables.setdefault("NCCL_IB_HCA", variables["NCCL_IB_HCA_LIST"])
        self.env |= variables if distributed else {}
        self._head = self.network.text("master_address", "")
        base = {**self.defaults, "training_iterations": self.network.whole("training_iterations", 10)}
        base |= config.mapping("train_params" if self.later else "model_params")
        sweep = config.block("sweep")
        cells = {name: sweep.block("combinations").mapping(name) for name in sweep.mapping("combinations")}
        trials = {name: self._trial(name, base, body) for name, body in (cells or {DEFAULT_CELL: {}}).items()}
        self.choose(trials, sweep, "runs")
        self.model = self.params(self.trials[0]).text("model_name")

    def _trial(self, name: str, base: dict[str, Any], body: dict[str, Any]) -> Trial:
        """In the first layout a combination's id is only a label, and its values make the key."""
        named = {_OF_KEY[part]: value for part, value in dimensions(name).items() if part in _OF_KEY}
        values = {key: value for key, value in (base | named | body).items() if key not in ("name", "result_dict")}
        params = self.params(Trial(name, 0, values))
        key = ",".join(f"{part}={params.text(full)}" for part, full in _OF_KEY.items())
        return Trial(name if named or name == DEFAULT_CELL else key, params.whole("training_iterations"), values)

    def head(self, place: Place) -> str:
        """A loopback address, which configs for one host have, would leave each host alone."""
        given = self._head or self.env.get("MASTER_ADDR", "")
        return place.head if given.lower() in _LOOPBACK else given

    def sizes(self, trial: Trial) -> dict[str, int]:
        params = self.params(trial)
        return {"seq_len": params.whole("sequence_length"), "global_batch": params.whole("global_batch_size")}

    def smoke(self) -> Trial:
        block, first = self.config.block("smoke"), self.trials[0]
        # Unless it is given, the batch is the cell's: no other is sure to suit its parallelism.
        sizes = {key: block.whole(key) for key in ("micro_batch_size", "global_batch_size") if block.text(key, "")}
        small = {"micro_batch_size": 1, **sizes, "precision": block.text("precision", "BF16")}
        return first.changed(block.whole("iters", 10), **small)

    def resume_plan(self) -> ResumePlan:
        if "checkpoint" not in self.config:
            return super().resume_plan()
        block = self.config.block("checkpoint")
        period, first = block.whole("save_interval", 20), block.whole("save_iters", 21)
        if period > first:
            raise block.refuse("save_interval", f"at most save_iters, which is {first}")
        trial = self.trials[0].changed(block.whole("resume_iters", first + 4, least=first + 1))
        enabled = block.flag("enforce", False)
        return ResumePlan(trial, enabled, first // period * period, first, block.number("loss_rtol", 0.05))

    def batch_settings(self, params: Block) -> dict[str, Any]:
        params.skip("training_iterations")
        return {
            "data.seq_len": params.whole("sequence_length"),
            "data.batch_size": params.whole("global_batch_size"),
            "data.micro_batch_size": params.whole("micro_batch_size"),
        }
