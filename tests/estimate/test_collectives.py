"""The price of collectives, and the links that it rests on."""

import runpy
import statistics
from pathlib import Path

import pytest
from hypothesis import given, strategies

from torchgauge.estimates import devices
from torchgauge.estimates.parallel.collectives import Collective, collective_seconds, shipped_curves
from torchgauge.records.links import bus_factor, links_of, links_with

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather")


def test_every_built_in_gpu_has_links_of_the_right_kind():
    fast = {key for key, device in devices.built_in().items() if links_of(device.name).kind == "nvlink"}
    assert {"v100-sxm", "a100-sxm-40", "h100-sxm", "h200-sxm", "b200", "mi300x"} <= fast
    assert not {key for key in fast if "pcie" in key or "rtx" in key or "nvl" in key}
    assert links_of("Some Other GPU") is None


def test_gpus_with_no_switch_have_only_the_links_to_their_group():
    links = links_of("AMD Instinct MI300X")
    assert links.bus_bytes_per_s(8) == pytest.approx(7 * links.bus_bytes_per_s(2))


@given(
    strategies.sampled_from(sorted(device.name for device in devices.built_in().values())),
    strategies.sampled_from(OPERATIONS),
    strategies.integers(1, 2**36),
    strategies.integers(2, 16),
    strategies.integers(1, 1024),
)
def test_more_bytes_and_a_slower_network_never_take_less(gpu, operation, size, local, nodes):
    links, call = links_of(gpu), Collective(operation, size, local * nodes, nodes, local)
    seconds = collective_seconds(call, links, local)
    assert collective_seconds(call._replace(bytes=2 * size), links, local) > seconds > 1e-6
    assert collective_seconds(call, links_with(links, gbps=links.network_gbps / 2), local) >= seconds
    # Only switches that reduce can beat the nominal rate, and not by much.
    assert size * bus_factor(operation, local) / seconds < 1.15 * links.bytes_per_s


def test_groups_that_cross_nodes_side_by_side_share_the_network():
    links, call = links_with(links_of("H100"), gbps=100), Collective("all_reduce", 2**30, 4, 4, 1)
    alone, among_eight = (collective_seconds(call, links, per_node) for per_node in (1, 8))
    assert among_eight == pytest.approx(8 * alone, rel=0.01)


def test_the_shipped_curves_are_the_fit_and_hold_on_unseen_sizes(public_data, monkeypatch):
    monkeypatch.setenv("TORCHGAUGE_DATA", str(public_data("distributed_runs").parent))
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "parallel_collectives.py"))
    measured = script["tables"]()
    fitted = script["fit"](measured).inside["h100"]["all_reduce"][8]
    assert shipped_curves().inside["h100"]["all_reduce"][8] == pytest.approx(fitted, rel=0.01)
    errors = script["errors"](measured, shipped_curves())
    assert statistics.mean(error for own, _ in errors.values() for error in own) < 0.1
    for system in ("a100_sxm", "h100_sxm", "h200_sxm", "b200_sxm", "rtx_pro_6000_server"):
        assert statistics.mean(errors[system][1]) < 0.1
