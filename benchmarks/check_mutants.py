"""How many wrong variants does `bench` catch, and how many right ones does it refuse?

Every case of `mutants.py` is printed. The held-out models played no part in choosing the checks' rules.
"""

import argparse
from collections import Counter
from pathlib import Path

import mutants

import torchgauge as tg

BRIEF = {"rounds": 2, "budget": 0.01, "warmup": 0, "max_warmup": 0.05, "threads": 1}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(mutants.MODELS))
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--task", choices=list(mutants.VARIANTS), action="append")
    parser.add_argument("--variant", action="append", help="only these, beside the baseline")
    arguments = parser.parse_args()
    chosen = {"model": list(mutants.HELD_OUT) if arguments.held_out else arguments.models}
    chosen |= {"variant": ["baseline", *arguments.variant]} if arguments.variant else {}
    counts, shown = Counter(), set()

    def show(record):
        for result in record.results:
            name = result.variant["variant"]
            if result.key in shown or (name == "baseline" and result.status == "ok"):
                continue
            shown.add(result.key)
            kind = "wrong" if name in mutants.VARIANTS[result.workload]["wrong"] else "right"
            fate = result.agreement or result.status
            counts[kind, fate] += 1
            expected = fate in ("skipped", "mismatch" if kind == "wrong" else "confirmed")
            reason = "" if expected else " ".join(each.message for each in result.findings[:1])
            print(result.workload, result.point["model"], name, kind, fate, reason, sep="\t", flush=True)

    for task in arguments.task or mutants.VARIANTS:
        tg.bench(f"{Path(mutants.__file__)}::{task}", set=chosen, on_point=show, **BRIEF)
    for kind in ("wrong", "right"):
        print(
            f"{kind}:", ", ".join(f"{n} {fate}" for (each, fate), n in sorted(counts.items()) if each == kind)
        )


if __name__ == "__main__":
    main()
