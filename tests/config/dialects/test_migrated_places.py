"""A migrated job's trackers, and its places in S3."""

import pytest

from foreign_jobs import sample
from maxtrn.config.loading import load_foreign
from maxtrn.planning.plan import with_vocabulary
from maxtrn.pretrained.resolving import resolve
from maxtrn.tokenizers.tokenizer import ByteTokenizer
from maxtrn.tools.sweep.vetting import vet
from s3_server import s3, s3_server  # noqa: F401

LLAMA, NEMO, PRIMUS = "hf_llama3_8B_config", "nemo/megatron_llama_config", "llama3.1_8B-BF16-pretrain"
WANDB = "exp_manager.create_wandb_logger=True", "+exp_manager.wandb_logger_kwargs.project=my job"
MLFLOW = "+exp_manager.create_mlflow_logger=True", "+exp_manager.mlflow_logger_kwargs.tracking_uri=http://a:b@localhost"


def translated(name, *overrides):
    translation, config = load_foreign(sample(name), overrides)
    return resolve(config), " ".join(translation.notes)


@pytest.mark.parametrize(
    ("name", "overrides", "package", "variables"),
    [
        (NEMO, WANDB, "wandb", "WANDB_PROJECT='my job'"),
        (LLAMA, MLFLOW, "mlflow", "MLFLOW_TRACKING_URI='http://***@localhost'"),
        (PRIMUS, ("disable_wandb=false", "wandb_project=mine"), "wandb", "WANDB_PROJECT=mine"),
    ],
)
def test_a_tracker_is_pointed_to_and_not_turned_on(name, overrides, package, variables):
    config, notes = translated(name, *overrides)
    assert not config.train.trackers and f"set {variables} and add: train.trackers={package}" in notes
    config, notes = translated(name, *overrides, f"train.trackers={package}")
    assert config.train.trackers == (package,) and "trackers" not in notes + translated(name)[1]


@pytest.mark.parametrize(
    ("name", "overrides", "train"),
    [
        (LLAMA, ["data.train_dir=s3://my-data/a"], "s3://my-data/a"),
        (NEMO, ["model.data.data_prefix=[1,s3://my-data/a,3,s3://my-data/b]"], None),
        (NEMO, ["model.data.data_prefix={train:[s3://my-data/a],validation:[s3://my-data/v]}"], "s3://my-data/a"),
        (PRIMUS, ["mock_data=false", "train_data_path=1 s3://my-data/a 3 s3://my-data/b"], None),
        (PRIMUS, ["mock_data=false", "train_data_path=[s3://my-data/a]"], "s3://my-data/a"),
        ("llama3_8B-BF16-sft", ["sft_dataset_name=s3://my-data/a", "hf_path=null"], "s3://my-data/a"),
    ],
)
def test_data_in_s3_keeps_its_name(name, overrides, train):
    config, notes = translated(name, *overrides)
    assert config.data.train == (train or (("s3://my-data/a", 1), ("s3://my-data/b", 3)))
    assert "my-data" not in notes


def test_checkpoints_in_s3_keep_their_names_and_are_not_searched():
    config, notes = translated(
        LLAMA, "exp_manager.explicit_log_dir=s3://my-runs/a", "exp_manager.resume_if_exists=True"
    )
    assert config.run.dir == "s3://my-runs/a" and "give it as exp_manager.resume_from_checkpoint" in notes
    assert "give it as load" in translated(PRIMUS, "workspace=s3://my-runs", "auto_continue_train=true")[1]
    settings = load_foreign(sample(PRIMUS), ["load=s3://my-runs/old", "ckpt_step=5"])[1]
    assert settings.model.init_from == "s3://my-runs/old/iter_0000005"


@pytest.mark.slow
def test_a_plan_and_a_sweep_read_a_tokenizer_in_s3(s3):  # noqa: F811
    url = s3.put("words/tokenizer.json", ByteTokenizer().with_mask().library().to_str().encode())
    assert with_vocabulary(translated(NEMO, f"model.tokenizer.type={url}")[0]).model.vocab_size == 259
    (verdict,) = vet("base", [[f"data.tokenizer={url}", f"data.train={s3.put('a.txt', b'Some text.')}"]])
    assert verdict.refusal is None and len(verdict.data) == 1
