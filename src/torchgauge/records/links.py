"""What joins the GPUs of a job: the links inside a node, and the network between nodes."""

import re
from typing import Literal

import msgspec

LinkKind = Literal["nvlink", "pcie"]

# Of a link's nominal rate, what the largest collectives reach in the measured tables.
_USUAL_SHARE = {"nvlink": 0.77, "pcie": 0.5}
NETWORK_SHARE = 0.85


class Links(msgspec.Struct, frozen=True):
    """A GPU's links to the others in its node, and the network that such nodes usually have.

    Attributes:
        kind: `nvlink` also stands for AMD's Infinity Fabric.
        bytes_per_s: The nominal rate of one GPU in one direction, which is half of what NVIDIA advertises.
        network_gbps: Gigabits a second per node.
        like: The measured system whose latencies and efficiencies these links are given.
        peers: If there is no switch, the number of neighbours among which the rate is divided.
        measured: Whether `like` has this very GPU and rate.
    """

    kind: LinkKind
    bytes_per_s: float
    network_gbps: float
    like: str
    peers: int = 0
    measured: bool = False

    def reachable_bytes_per_s(self, ranks: int) -> float:
        """The nominal rate that a group of `ranks` in one node can use."""
        return self.bytes_per_s * (min(1.0, max(ranks - 1, 1) / self.peers) if self.peers else 1.0)

    def bus_bytes_per_s(self, ranks: int, nodes: int = 1) -> float:
        """About the bus bandwidth that a large collective should reach. Small ones reach much less."""
        local = -(-ranks // nodes)
        inside = _USUAL_SHARE[self.kind] * self.reachable_bytes_per_s(local)
        return inside if nodes == 1 else min(inside, NETWORK_SHARE * self.network_gbps * 1e9 / 8)


_PCIE = {
    generation: Links("pcie", rate, 100, "pcie")
    for generation, rate in {3: 15.75e9, 4: 31.5e9, 5: 63e9}.items()
}
# By the name that the driver gives, first match first. The rates are the makers'.
_KNOWN = {
    r"rtx pro 6000": Links("pcie", 63e9, 100, "pcie", measured=True),
    r"[hb]\d00.*(pcie|nvl)|rtx 50\d0|rtx pro": _PCIE[5],
    r"[pv]100.*pcie|\b[pt]4\b|\bp40\b|rtx 20\d0|quadro|titan": _PCIE[3],
    r"a[18]00.*pcie|\b(a[1-4]0g?|l4|l40s?)\b|rtx (a?\d000|[34]0\d0)|mi(100|210)": _PCIE[4],
    r"v100": Links("nvlink", 150e9, 100, "v100", measured=True),
    r"a100": Links("nvlink", 300e9, 1600, "a100", measured=True),
    r"[ah]800": Links("nvlink", 200e9, 1600, "a100"),
    r"\bh100": Links("nvlink", 450e9, 3200, "h100", measured=True),
    r"\bh200": Links("nvlink", 450e9, 3200, "h200", measured=True),
    r"gh200|\bh20\b": Links("nvlink", 450e9, 3200, "h200"),
    r"b[23]00": Links("nvlink", 900e9, 3200, "b200", measured=True),
    r"mi250": Links("nvlink", 100e9, 800, "a100"),
    r"mi3[02]\dx": Links("nvlink", 448e9, 3200, "a100", peers=7),
}


def links_of(gpu_name: str) -> Links | None:
    """The links that a GPU of this name usually has, or None if it is not known."""
    return next((links for pattern, links in _KNOWN.items() if re.search(pattern, gpu_name.lower())), None)


def links_with(
    base: Links | None, kind: LinkKind | None = None, gbs: float | None = None, gbps: float | None = None
) -> Links:
    """`base`, or else PCIe 4, with what a device file says: a kind, a rate, and a network."""
    links = base or _PCIE[4]
    if kind not in (None, links.kind):
        usual = _PCIE[4] if kind == "pcie" else Links("nvlink", 300e9, 0, "a100")
        links = msgspec.structs.replace(usual, network_gbps=links.network_gbps)
    if gbs:
        links = msgspec.structs.replace(links, bytes_per_s=gbs * 1e9, measured=False)
    return msgspec.structs.replace(links, network_gbps=gbps or links.network_gbps)


def bus_factor(operation: str, ranks: int) -> float:
    """What nccl-tests multiplies a buffer's bytes a second by, to compare them with a link's rate.

    The buffer is the whole one: the output of an `all_gather`, and the input of a `reduce_scatter`.
    """
    if operation in ("broadcast", "reduce", "send_recv"):
        return 1.0
    return (2 if operation == "all_reduce" else 1) * (ranks - 1) / ranks
