"""Our logs of compiled steps beside the kernels that an H100 ran: `python benchmarks/compiled_kernels.py`.

It needs `gpu_runs` under TORCHGAUGE_DATA, and transformers 5.17, whose masks under the compiler differ from
those of later versions. Shell patterns, such as `gpt2.*`, choose rows.
"""

import statistics
import sys

import h100_runs

GENERATED = ("inductor::pointwise", "inductor::reduction")

if __name__ == "__main__":
    errors = []
    for row in h100_runs.rows(*sys.argv[1:]):
        if row.mode == "compile":
            log = h100_runs.log_of(row)
            ours = sum(log.calls[event.call].name in GENERATED for event in log.events)
            real = sum(
                each["calls"] for each in h100_runs.operators_of(row) if each["op"].startswith("triton")
            )
            errors.append(abs(ours / real - 1))
            print(f"{row.name}: {ours} generated kernels, against {real:.0f}")
    print(f"Error of the count: mean {statistics.mean(errors):.1%}, median {statistics.median(errors):.1%}")
