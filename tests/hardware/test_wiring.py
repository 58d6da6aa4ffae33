"""Which meshes a Trainium's chips can route."""

import dataclasses
import json
import math

import jax
import pytest

import maxtrn
import meshes
from foreign_jobs import sample
from helpers import cli, refused
from maxtrn.config.layouts import AXES, check_layout
from maxtrn.errors import InputError
from maxtrn.hardware import runtime
from maxtrn.hardware.chips import MACHINES
from maxtrn.hardware.environment import as_configured
from maxtrn.hardware.wiring import Wiring
from maxtrn.parallel.layout import Layout
from maxtrn.planning.plan import routing_advice
from maxtrn.pretrained.resolving import resolve

TRN2 = Wiring.of(MACHINES["trn2.48xlarge"])
# The tests have 8 devices. On this torus they form a ring only as 0, 1, 2, 3, 7, 6, 5, 4.
SMALL = dataclasses.replace(MACHINES["trn2.48xlarge"], devices=8, torus=(2, 4))


def sizes(**given):
    return dict.fromkeys(AXES, 1) | given


def plan(capsys, *arguments):
    return json.loads(cli(capsys, "plan", *arguments, "--json")[1])


@pytest.mark.parametrize(
    ("name", "cores", "working", "failing"),
    [
        # From `get_logic_chosen` in NxD's parallel_state.py. 32 x 2 and 64 x 2 work only in another order.
        ("trn2.48xlarge", 2, (4, 16, 64), (8, 32)),
        ("trn2.48xlarge", 1, (4, 8, 32, 128), (16, 64)),
        # AWS's list of the counts of workers that a trn1 takes.
        ("trn1.32xlarge", 1, (1, 2, 8, 32), (4, 16)),
        ("trn3", 2, (2, 4, 8, 16, 32, 64), ()),  # Its chips meet in a switch.
    ],
)
@pytest.mark.parametrize("nodes", [1, 3])
def test_the_wiring_agrees_with_each_layout_that_aws_lists(name, cores, working, failing, nodes):
    machine = as_configured(MACHINES[name], {}, cores)
    for tensor in (*working, *failing):
        problem = Wiring.of(machine).layout_problem(sizes(data=nodes * machine.devices // tensor, tensor=tensor))
        assert (problem is None) == (tensor in working), tensor


def test_three_axes_of_four_route_and_an_axis_of_two_beside_a_chip_does_not():
    assert TRN2.layout_problem(sizes(stage=4, data=4, tensor=4)) is None
    for axis in ("stage", "data", "context"):
        assert "forms no ring" in TRN2.layout_problem(sizes(**{axis: 2}, fsdp=8, tensor=4))
    # The stages' chips form a ring, but not in the stages' order.
    assert "device 12 sends to device 16" in TRN2.layout_problem(sizes(stage=16, tensor=4))
    assert TRN2.layout_problem(sizes(stage=2, fsdp=16, tensor=4)) is None  # On two nodes.


@pytest.mark.parametrize(("chip", "neighbours"), [(0, {12, 3, 4, 1}), (6, {2, 5, 10, 7}), (15, {11, 14, 3, 12})])
def test_a_chip_can_swap_with_the_neighbours_that_neuron_ls_shows(chip, neighbours):
    swaps = {other: [(4 * chip, 4 * other), (4 * other, 4 * chip)] for other in range(16) if other != chip}
    assert {other for other, pairs in swaps.items() if not TRN2.permute_problem(pairs)} == neighbours


def test_open_chains_and_uneven_groups_do_not_route():
    assert "chain forms no ring" in TRN2.permute_problem([(0, 1), (1, 2), (2, 3)])
    assert TRN2.group_problem([0, 1, 4]) and not TRN2.group_problem([0, 1, 4, 5])


@pytest.mark.parametrize(("context", "tensor"), [(4, 4), (16, 4), (32, 4), (32, 2), (4, 16)])
def test_a_contexts_ring_visits_every_device_over_links(context, tensor):
    ring = [place * tensor for place in TRN2.context_ring(sizes(context=context, tensor=tensor))]
    assert sorted(ring) == list(range(0, context * tensor, tensor))
    assert TRN2.permute_problem(zip(ring, [*ring[1:], ring[0]], strict=True)) is None


@pytest.mark.slow
def test_a_ring_in_the_order_of_the_links_gives_one_devices_gradients(monkeypatch):
    monkeypatch.setattr(runtime, "machine_of", lambda device: SMALL)
    model = "model.layers=1 data.seq_len=32 model.sliding_window=13"
    assert meshes.make_setup(model, "mesh.context=8").layout.context_ring == (0, 1, 2, 3, 7, 6, 5, 4)
    batch = meshes.make_batch(length=32)
    meshes.assert_agree(meshes.answerer(f"{model} mesh.context=8")(batch), meshes.answerer(model)(batch))


@pytest.mark.parametrize(
    ("tensor", "axis", "size"), [(32, "data", 2), (4, "stage", 2), (4, "context", 2), (8, "data", 1)]
)
def test_the_nearest_layout_routes_and_changes_only_the_mesh(tensor, axis, size):
    asked = [f"mesh.tensor={tensor}", f"mesh.{axis}={size}"]
    config = resolve(maxtrn.load_config("llama3_8b", asked))
    assert not TRN2.routes(check_layout(config, 64))
    changes = routing_advice(config, TRN2, 64).rpartition(": ")[2].split()
    assert changes and all(change.startswith("mesh.") for change in changes)
    found = check_layout(resolve(maxtrn.load_config("llama3_8b", asked + changes)), 64)
    assert math.prod(found.values()) == 64 and TRN2.routes(found)


def test_advice_fits_in_memory_and_routes_whatever_was_wrong(capsys):
    # Nearer is tensor=2, at which the step does not fit.
    assert plan(capsys, "llama3_8b", "--hardware", "trn1")["warnings"][0].endswith("same batch: mesh.tensor=8")
    assert refused(capsys, "plan", "llama3_8b", "mesh.tensor=64", "--hardware", "trn2").count("mesh.tensor=16") == 1
    assert plan(capsys, "llama3_8b", "--hardware", "trn2")["size_caution"].endswith("add mesh.tensor=16.")


def test_a_part_of_a_node_is_judged_by_where_it_lies():
    two_chips = [Wiring(MACHINES["trn2.48xlarge"], 8, first).routes(sizes(data=8)) for first in (8, 12)]
    assert two_chips == [True, False]  # The chips 2 and 3 are neighbours, and 3 and 4 are not.


def test_a_run_does_not_start_on_a_mesh_that_cannot_be_routed(config, monkeypatch):
    monkeypatch.setattr(runtime, "machine_of", lambda device: SMALL)
    assert jax.device_count() == 8
    with pytest.raises(InputError, match=r"devices 0, 2, 4, 6 .* forms no ring\. The nearest .*: mesh.tensor=1$"):
        maxtrn.Trainer(config("mesh.cpu_devices=8", "mesh.tensor=2"))
    with pytest.raises(InputError, match="forms no ring"):
        Layout.create(data=4, tensor=2)


def test_plan_names_a_layout_that_routes_and_its_search_offers_no_other(capsys):
    facts = plan(capsys, "llama3_8b", "mesh.tensor=8", "--hardware", "trn2", "--nodes", 2)
    assert not facts["routes"] and facts["warnings"][0].endswith("with the same batch: mesh.tensor=4")
    ranking = plan(capsys, "llama3_8b", "mesh.tensor=8", "--hardware", "trn2", "--search")["ranking"]
    assert len(ranking) == 10 and all(one["routes"] and one["mesh"]["tensor"] not in (8, 32) for one in ranking)


def test_a_migrated_job_is_told_of_a_layout_that_routes_with_its_batch(capsys):
    job = sample("hf_llama3_8B_config")
    (note,) = [line for line in cli(capsys, "migrate", job)[1].splitlines() if "forms no ring" in line]
    assert note.strip().startswith("trn2.48xlarge") and note.endswith(": mesh.tensor=16")
    before, after = (plan(capsys, job, *more, "--hardware", "trn2") for more in ([], ["mesh.tensor=16"]))
    assert (before["routes"], after["routes"]) == (False, True)
    assert before["tokens_per_step"] == after["tokens_per_step"]


def test_one_core_a_device_doubles_the_devices_that_are_planned(capsys, monkeypatch):
    job = sample("hf_llama3_8B_trn2_config")
    assert [plan(capsys, job, f"trainer.lnc={n}", "--hardware", "trn2")["devices"] for n in (1, 2)] == [128, 64]
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    assert plan(capsys, "llama3_8b", "--hardware", "trn2")["devices"] == 128
    assert "must agree" in refused(capsys, "plan", "llama3_8b", "mesh.neuron_cores=2", "--hardware", "trn2")
