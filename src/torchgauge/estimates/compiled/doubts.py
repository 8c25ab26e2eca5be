"""What the reader of a compiled step's estimate should know about how it was followed."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torchgauge.records.device import Device
from torchgauge.records.findings import Code, Finding

_MOST_NAMED = 3


@dataclass
class CompilerDoubts:
    """Collected while the step runs and while its log is rewritten.

    Attributes:
        graphs: How many forward graphs the step runs.
        breaks: For each reason and line, whether the code there asked for one whole graph.
        unfollowed: Compilers whose code was priced as eager code.
        unheeded: Settings and optimisations that change the real kernels, and not the log.
        not_replayed: Why graphs run without the CUDA graphs that they asked for.
    """

    graphs: int = 0
    breaks: dict[tuple[str, str], bool] = field(default_factory=dict)
    unfollowed: set[str] = field(default_factory=set)
    unheeded: set[str] = field(default_factory=set)
    not_replayed: set[str] = field(default_factory=set)
    changing_shapes: bool = False

    def findings(self, device: Device) -> Iterator[Finding]:
        if self.unfollowed:
            yield Code.PRICED_AS_EAGER.warning(
                f"This variant is compiled ({', '.join(sorted(self.unfollowed))}), and that part was priced "
                "as eager code.",
                "Fusion usually saves memory traffic and host time; measure it with `bench`.",
            )
        if self.breaks:
            yield self._breaks()
        if self.not_replayed:
            yield Code.CUDA_GRAPHS_SKIPPED.warning(
                f"CUDA graphs would be skipped for some compiled code: {_listed(sorted(self.not_replayed))}.",
                "Keep the graph's tensors on the GPU. Make a tensor that it changes a buffer of the module, "
                "or pass it to `torch._dynamo.mark_static_address`.",
            )
        if self.graphs:
            yield from self._limits(device)

    def _breaks(self) -> Finding:
        places = [f"{reason} at {place}" for reason, place in self.breaks]
        message = f"The compiled code breaks its graph, so nothing fuses across {_listed(places)}."
        evidence = {"breaks": places, "graphs": self.graphs}
        if any(self.breaks.values()):
            message += " With fullgraph=True, a real run raises an error there."
            return Code.GRAPH_BREAKS.warning(message, "Remove the break, or drop fullgraph=True.", evidence)
        advice = "Move those lines out of the compiled code. `bench` lists the breaks of a real run."
        return Code.GRAPH_BREAKS.info(message, advice, evidence)

    def _limits(self, device: Device) -> Iterator[Finding]:
        left_out = sorted(self.unheeded)
        if self.changing_shapes:
            left_out.append(
                "compiling or recording again for new shapes, and slower kernels for dynamic ones"
            )
        if device.backend == "cpu":
            left_out.append("how well a C++ compiler vectorises the fused loops")
        if left_out:
            yield Code.COMPILER_NOT_FOLLOWED.warning(
                f"The estimate of the compiled code leaves out {'; '.join(left_out)}.",
                "Measure it with `bench` before you rely on the gain.",
                {"left_out": left_out},
            )
        yield Code.COMPILER_MODELLED.info(
            f"The compiled code ({self.graphs} graph{'s' * (self.graphs > 1)}) was priced by Inductor's "
            "rules, without compiling it. Python that Dynamo cannot trace would break a graph unseen.",
            "`bench` on any machine lists the real graph breaks, and the time that compiling takes.",
            {"graphs": self.graphs},
        )


def _listed(phrases: list[str]) -> str:
    more = len(phrases) - _MOST_NAMED
    return "; ".join(phrases[:_MOST_NAMED]) + (f"; and {more} more" if more > 0 else "")
