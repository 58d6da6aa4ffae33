"""What the compiled program really holds and sends."""

import time

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from maxtrn import Layout
from maxtrn.planning.collectives import read_collectives, sent_by_axis
from meshes import rehearse

EVEN = "model.vocab_size=64 model.kv_heads=2 optimizer.name=adamw"
WIDE = f"{EVEN} model.width=64 model.mlp_width=256 data.seq_len=64"
LONG = f"{EVEN} model.layers=2 data.batch_size=1"


def xla(overrides, figure):
    return rehearse(overrides).figures()["xla"][figure]


def collectives(overrides):
    rehearsal = rehearse(overrides)
    return read_collectives(rehearsal.compiled.as_text(), rehearsal.work.sizes)


@pytest.mark.core
def test_reader_counts_collectives_whose_sizes_are_known():
    layout = Layout.create(data=2, tensor=4)

    def local(x):
        def turn(x, _):
            return jax.lax.psum(jax.lax.ppermute(x, "data", [(0, 1), (1, 0)]), "tensor"), None

        x = jax.lax.all_gather(jax.lax.scan(turn, x, length=5)[0], "data", tiled=True)
        return jax.lax.psum_scatter(jax.lax.all_to_all(x, "tensor", 0, 1, tiled=True), ("data", "tensor"), tiled=True)

    whole = PartitionSpec()
    by_hand = jax.shard_map(local, mesh=layout.mesh, in_specs=whole, out_specs=whole, check_vma=False)
    text = jax.jit(by_hand).lower(np.zeros((16, 16), "f4")).compile().as_text()
    sent = {"data": 5 * 1024 + 1024, "tensor": 5 * 2 * 768 + 1536, "data+tensor": 1792}
    assert sent_by_axis(read_collectives(text, layout.mesh.shape)) == sent
    rows = NamedSharding(layout.mesh, PartitionSpec("tensor"))
    text = (
        jax.jit(lambda x: x.T @ x, in_shardings=rows, out_shardings=rows)
        .lower(np.zeros((4096, 16), "f4"))
        .compile()
        .as_text()
    )
    assert [(one.kind, one.sent_bytes) for one in read_collectives(text, layout.mesh.shape)] == [
        ("reduce-scatter", 768)
    ]


@pytest.mark.parametrize(
    ("mesh", "share"),
    [
        ("mesh.data=4 mesh.zero1=true data.micro_batch_size=1", (1 + 2 / 4) / 3),
        pytest.param(
            "mesh.fsdp=4 mesh.tensor=2 mesh.sequence_parallel=true train.remat=full", 1 / 8, marks=pytest.mark.slow
        ),
        pytest.param("mesh.stage=2 mesh.stage_repeats=2 mesh.fsdp=2 mesh.tensor=2", 1 / 8, marks=pytest.mark.slow),
        pytest.param("mesh.stage=4 mesh.context=2 model.layers=7", 1 / 4, marks=pytest.mark.slow),
        pytest.param(
            "mesh.expert=8 model.experts=8 model.capacity_factor=1.5 model.mlp_width=4096",
            1 / 8,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_state_falls_as_the_mesh_says_and_the_plan_knows(mesh, share, capfd):
    rehearsal = rehearse(f"{WIDE} {mesh}")
    plan, measured = rehearsal.figures().values()
    assert measured["state_bytes"] == pytest.approx(share * 12 * rehearsal.work.subject.model.parameter_count, 0.05)
    assert plan["state_bytes"] == pytest.approx(measured["state_bytes"], 0.001)
    assert sum(plan["traffic"].values()) == pytest.approx(sum(measured["traffic"].values()), 0.25)
    assert "rematerializ" not in capfd.readouterr().err.lower()


def test_involuntary_rematerialisation_would_be_seen(capfd):
    mesh = Layout.create(data=2, fsdp=2, tensor=2).mesh
    before, after = (
        NamedSharding(mesh, PartitionSpec(*spec))
        for spec in ((("data", "fsdp"), None, "tensor"), (None, "tensor", "data"))
    )
    new = time.time_ns() % 2**24  # A program from the compile cache would say nothing.
    jax.jit(
        lambda x: jax.lax.with_sharding_constraint(x * 2, before) + new, in_shardings=before, out_shardings=after
    ).lower(np.zeros((4, 4, 4))).compile()
    assert "rematerializ" in capfd.readouterr().err.lower()


@pytest.mark.parametrize("more", ["", pytest.param("mesh.stage=2 mesh.microbatches=2", marks=pytest.mark.slow)])
def test_zero1_reduces_gradients_once_a_step(more):
    overrides = f"{WIDE} mesh.data=4 mesh.zero1=true data.micro_batch_size=1 {more}"
    work = rehearse(overrides.strip()).work
    over_data = [one for one in collectives(overrides.strip()) if "data" in one.axes]
    assert work.split.accumulation > 1 and {one.times for one in over_data} == {1}
    for kind in ("reduce-scatter", "all-gather"):
        assert sum(one.array_bytes for one in over_data if one.kind == kind) == 4 * work.weights.stored


@pytest.mark.slow
def test_attention_memory_is_linear_in_length_and_falls_with_the_ring():
    short, long, ring = (
        xla(f"{LONG} {more}", "temporary_bytes")
        for more in ("data.seq_len=8192", "data.seq_len=16384", "data.seq_len=16384 mesh.context=8")
    )
    assert long < 2.1 * short and long < 16384**2 / 4
    assert ring < long / 4
    kinds = {one.kind for one in collectives(f"{LONG} data.seq_len=16384 mesh.context=8") if one.array_bytes > 10_000}
    assert kinds <= {"collective-permute", "all-reduce"} and "collective-permute" in kinds


@pytest.mark.slow
def test_remat_saves_memory_in_order():
    model = f"{EVEN} model.layers=16 model.mlp_width=64 data.seq_len=512"
    choices = ("none", "full train.remat_layers=8", "selective", "full")
    measured = [xla(f"{model} train.remat={choice}", "temporary_bytes") for choice in choices]
    assert measured == sorted(set(measured), reverse=True) and measured[-1] < measured[0] / 3


@pytest.mark.slow
def test_pipeline_memory_is_as_planned_and_does_not_grow_with_the_batch():
    model = f"{WIDE} model.layers=16 data.seq_len=512 mesh.stage=4 data.micro_batch_size=1"
    measured = {}
    for more in (
        "data.batch_size=16",
        "data.batch_size=64",
        "data.batch_size=64 mesh.microbatches=4",
        "mesh.stage_repeats=2 train.remat=full",
    ):
        plan, measured[more] = (side["temporary_bytes"] for side in rehearse(f"{model} {more}").figures().values())
        assert 0.7 * plan < measured[more] < 1.15 * plan, more
    one_pass, four_passes, fewer_in_flight, _ = measured.values()
    assert four_passes < 1.05 * one_pass and fewer_in_flight < 0.5 * one_pass
