"""The distributed suite on two real sshd."""

import pytest

from suites import SMALL, actuals, copied, edit, failed, flags, statuses, validate

pytest_plugins = ["servers"]
pytestmark = pytest.mark.slow


def test_two_hosts_pass_in_two_precisions(ssh_cluster_file, ssh_hosts, capsys, tmp_path):
    config = copied(capsys, "maxtrn_distributed", tmp_path)
    # A model this small learns less than the packaged one.
    edit(
        tmp_path / "mine_threshold.json", lambda tree: [tree[key].pop("training.final_loss") for key in list(tree)[1:]]
    )
    arguments = ("maxtrn_distributed", *SMALL, "--cluster_file", ssh_cluster_file, "--config_file", config)
    results = validate(capsys, tmp_path, *arguments, "--self-contained-html", "--log-file", tmp_path / "progress.log")
    assert {name for name, status in statuses(results).items() if status != "PASS"} <= {"setup_rdma", "setup_tokenizer"}
    assert [node.name for node in results.nodes] == list(map(str, ssh_hosts))
    for node in results.nodes:
        assert actuals(node)["matmul_tflops_per_device"] > 0 < actuals(node)["bus_gb_per_second"]
    fp32, bf16 = (list(cell.curves["loss"].values) for cell in results.cells)
    assert len(fp32) == 12 and fp32 != bf16 and fp32 == pytest.approx(bf16, rel=0.05) and fp32[-1] < fp32[0] - 1
    found = actuals(results.cells[0])
    assert (found["resumed_from_step"], found["resume_differences"], found["final_states_that_differ"]) == (5, 0, 0)
    assert found["training.tokens_per_sec_total"] == pytest.approx(2 * found["training.tokens_per_sec_per_gpu"])
    assert found["rank_slowdown"] >= 1
    assert not list(tmp_path.rglob("checkpoints")) and "teardown" in (tmp_path / "progress.log").read_text()


def test_each_of_three_hosts_is_timed_with_its_neighbours(ssh_cluster_file, ssh_hosts, capsys, tmp_path):
    (cluster := tmp_path / "cluster.json").write_text(ssh_cluster_file.read_text())
    edit(cluster, lambda tree: tree["node_dict"].update({f"localhost:{ssh_hosts[0].port}": {"vpc_ip": "127.0.0.1"}}))
    limits = ("probes.collective_mib=0.1", "probes.min_bus_gb_per_second=1e6")
    arguments = ("maxtrn_distributed", "collective", *SMALL, *limits, "--cluster_file", cluster)
    results = validate(capsys, tmp_path, *arguments, status=1)
    assert [failed(node) for node in results.nodes] == [{"bus_gb_per_second"}] * 3 and not flags(results)
    assert all(actuals(node)["link_gb_per_second"] > 0 for node in results.nodes)
