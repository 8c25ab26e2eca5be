"""The report of `estimate`: every case and device side by side, then where the time and memory go."""

from collections.abc import Callable, Iterator
from itertools import groupby, zip_longest

from torchgauge import units
from torchgauge.records.base import name_labels
from torchgauge.records.estimate import Estimate, EstimateRecord
from torchgauge.records.findings import Finding
from torchgauge.records.oplog import ROLES
from torchgauge.reports import document as parts
from torchgauge.reports import parallel
from torchgauge.reports.blocks import Fields, module_tree, peak_tensors, shape_fields, table
from torchgauge.reports.document import Block, Document, Marked, Range, Table, View
from torchgauge.reports.ranking import fastest_devices

# Past this many results, details would bury the comparison; they are all in the JSON.
_MOST_DETAILED, _MOST_MODULES = 6, 80
_METHODS = {"model": "cost model", "operators": "operators timed one by one"}
_BOUNDS = {"compute": "arithmetic", "memory": "memory traffic", "host": "the host", "transfer": "transfers"}


def document(record: EstimateRecord, view: View) -> Document:
    unranked, record = _namer(record.results), parallel.labelled(record)
    name = _namer(record.results)
    priced = [result for result in record.results if result.status == "ok"]
    blocks: list[Block] = [_times(record.results, name)]
    if priced:
        blocks += [
            each(priced, name) for each in (_generation, _throughput, _costs, _memory, _roles, _checks)
        ]
        blocks.insert(1, parallel.communication(priced, unranked))
    if len(priced) > 1:
        titles = [_title(result, name) for result in priced]
        roles = [role for role in ROLES if any(role in each.memory for each in priced)]
        layers = [
            (role.replace("_", " "), [float(each.memory.get(role, 0)) for each in priced]) for role in roles
        ]
        steps = list(zip(titles, map(_step, priced), strict=True))
        blocks[:0] = [
            parts.Intervals("Step time", "s", steps),
            parts.Bars("Peak memory", "bytes", titles, layers),
        ]
    blocks[:0] = parallel.plan(priced, unranked)
    blocks.append(parts.Findings([("", each) for each in record.findings] + _findings(record.results, name)))
    cases = [list(group) for _, group in groupby(priced, name)]
    if len(cases) <= _MOST_DETAILED:
        orders: list[Table] = []
        for results in cases:
            blocks += [parts.Heading(name(results[0])), *_peak(results, view), *_modules(results, view)]
            order = _order(results[0], view)
            if len(order.rows) > 1 and order not in orders:
                orders.append(order)
                blocks.append(order)
            elif len(order.rows) > 1:
                blocks.append(parts.Text("The module order is as above."))
            for result in results:
                blocks += [*parallel.details(result, view), *_operators(result, view)]
    else:
        blocks.append(
            parts.Text("Narrow the cases with --set to see modules and operators, or read the JSON.")
        )
    summary = [_sentence(result, name) + _bill(result, record.items) for result in priced]
    if len(priced) > _MOST_DETAILED:
        ends = min(priced, key=_step), max(priced, key=_step)
        least, most = (f"{units.seconds(_step(each).value)} ({_title(each, name)})" for each in ends)
        fitting = f"{sum(bool(each.fits) for each in priced)} of the {len(priced)} fit in memory."
        summary = [f"A step takes from about {least} to {most}.", fitting]
    summary[:0] = parallel.fewest_that_fit(priced, unranked) + fastest_devices(priced, name)
    if failed := sum(result.status == "failed" for result in record.results):
        summary.insert(0, f"{failed} of {len(record.results)} estimates failed.")
    context = f"Method: {_METHODS[record.method]}. Captured with torch {record.environment.torch}."
    return Document(
        f"Estimate of {record.target}",
        summary if priced else ["Nothing could be estimated."],
        blocks,
        context,
        failed=bool(failed) or not priced,
    )


def _namer(results: list[Estimate]) -> Callable[[Estimate], str]:
    """Names a case by the labels that tell it from the others."""
    labels = [result.point | result.variant for result in results]
    varied = {
        axis
        for each in labels
        for axis, label in each.items()
        if any(o.get(axis, label) != label for o in labels[:500])
    }
    varied |= {result.fit.axis for result in results if result.fit}
    several = len({result.workload for result in results}) > 1

    def name(result: Estimate) -> str:
        own = name_labels(
            {axis: label for axis, label in (result.point | result.variant).items() if axis in varied}
        )
        return f"{result.workload} {own}".strip() if several or not own else own

    return name


def _title(result: Estimate, name: Callable[[Estimate], str]) -> str:
    count = f"{result.ranks} x " * (result.ranks > 1 and "GPUs" not in result.point)
    return f"{name(result)} on {count}{result.device}"


def _step(result: Estimate) -> Range:
    return Range(result.step_s or 0.0, result.low_s or 0.0, result.high_s or 0.0)


def _sentence(result: Estimate, name: Callable[[Estimate], str]) -> str:
    bound = f", bound by {_BOUNDS.get(result.bound, result.bound)}" if result.bound else ""
    step = units.seconds(_step(result).value)
    text = f"{_title(result, name)}: about {step} a step{bound}; {_verdict(result)}."
    if result.first_token_s is not None:
        later = f", and each later one {units.seconds(result.per_token_s)}" if result.per_token_s else ""
        text += f" The first token takes {units.seconds(result.first_token_s)}{later}."
    return text


def _verdict(result: Estimate) -> str:
    size = units.size(result.reserved_bytes or result.peak_bytes or 0)
    if result.reserved_bytes and result.reserved_bytes != result.peak_bytes:
        size += " reserved"
    if result.fit and result.fit.largest:
        margin = f" with {100 * result.fit.margin:.3g}% left free" if result.fit.margin else ""
        return f"at {size} it is the largest {result.fit.axis} that fits{margin}"
    if result.overflow_step and not result.fits:
        growth = units.size(result.growth_bytes or 0)
        return (
            f"it does not fit, as it grows by {growth} a step and runs out in step {result.overflow_step:,}"
        )
    return f"at {size} it {'fits' if result.fits else 'does not fit'}"


def _bill(result: Estimate, items: float | None) -> str:
    if result.hours is None or items is None:
        return ""
    cost = "" if result.cost is None else f" and cost {_money(result.cost)}"
    amount = f"{items:,.0f}" if items >= 100 else f"{items:g}"
    hours = (
        f"{units.number(result.hours)} hours" if result.hours >= 0.1 else units.seconds(3600 * result.hours)
    )
    return f" {amount} {'items' if result.items_per_s else 'steps'} take {hours}{cost}."


def _money(amount: float) -> str:
    return f"{amount:,.2f}" if 0.1 <= amount < 1000 else units.number(amount)


def _case(result: Estimate, name: Callable[[Estimate], str]) -> Fields:
    return [("Case", "text", name(result)), ("Device", "text", result.device)]


def _times(results: list[Estimate], name: Callable[[Estimate], str]) -> Table:
    def row(each: Estimate) -> Fields:
        status = Marked(each.status, "bad" if each.status == "failed" else "muted")
        return [
            *_case(each, name),
            ("Step (interval)", "s", _step(each) if each.status == "ok" else status),
            ("Forward", "s", each.forward_s or None),
            ("Backward", "s", each.backward_s or None),
            ("Optimizer", "s", each.optimizer_s or None),
            ("Kernels", "s", each.device_s),
            ("Launches", "count", each.launches),
        ]

    return table("Time", map(row, results))


def _throughput(results: list[Estimate], name: Callable[[Estimate], str]) -> Table:
    rows: list[Fields] = [
        [
            *_case(each, name),
            ("Items", "per_s", each.items_per_s),
            ("Work", "flops", each.flops or None),
            ("Utilisation", "share", each.utilization or None),
            ("Attention", "text", ", ".join(each.attention) or None),
        ]
        for each in results
        if each.items_per_s or each.flops
    ]
    return table("Throughput", rows)


def _memory(results: list[Estimate], name: Callable[[Estimate], str]) -> Table:
    rows: list[Fields] = [
        [
            *_case(each, name),
            ("Peak", "bytes", each.peak_bytes),
            ("Reserved", "bytes", each.reserved_bytes if each.device_s is not None else None),
            ("Growth per step", "bytes", each.growth_bytes or None),
            ("Full in step", "count", each.overflow_step),
            ("Usable", "bytes", each.capacity_bytes),
            ("Fits", "text", Marked("yes", "good") if each.fits else Marked("no", "bad")),
        ]
        for each in results
    ]
    return table("Memory", rows)


def _roles(results: list[Estimate], name: Callable[[Estimate], str]) -> Table:
    rows: list[Fields] = [
        [
            *_case(each, name),
            *(
                (role.replace("_", " ").capitalize(), "bytes", each.memory.get(role) or None)
                for role in ROLES
            ),
        ]
        for each in results
    ]
    return table("Memory at its peak", rows)


def _generation(results: list[Estimate], name: Callable[[Estimate], str]) -> Table:
    rows: list[Fields] = [
        [
            *_case(each, name),
            ("Tokens", "count", each.tokens),
            ("First token", "s", each.first_token_s),
            ("Each later token", "s", each.per_token_s),
        ]
        for each in results
        if each.tokens
    ]
    return table("Generation", rows)


def _costs(results: list[Estimate], name: Callable[[Estimate], str]) -> Table:
    def spread(each: Estimate, amount: float | None) -> Range | None:
        step = _step(each)
        return None if amount is None else Range(*(amount * end / step.value for end in step))

    rows: list[Fields] = [
        [
            *_case(each, name),
            ("Hours (interval)", "number", spread(each, each.hours)),
            ("Cost (interval)", "number", spread(each, each.cost)),
        ]
        for each in results
        if each.hours is not None
    ]
    return table("Time and cost of all the items", rows)


def _peak(results: list[Estimate], view: View) -> list[Block]:
    """Devices differ only in workspaces, so one stands for all: the first that is too small, if any is."""
    shown = next((each for each in results if not each.fits), results[0])
    return peak_tensors(shown.peak_tensors, view, f"Alive at the peak on {shown.device}")


def _checks(results: list[Estimate], name: Callable[[Estimate], str]) -> Table:
    rows: list[Fields] = [
        [
            *_case(each, name),
            ("Estimated", "s", each.step_s),
            ("Measured", "s", check.measured_s),
            ("Error", "text", f"{check.time_error:+.1%}"),
            ("Estimated peak", "bytes", each.peak_bytes),
            ("Measured peak", "bytes", check.measured_peak_bytes),
            ("Peak error", "text", None if check.peak_error is None else f"{check.peak_error:+.1%}"),
        ]
        for each in results
        if (check := each.check)
    ]
    return table("Against a real run", rows)


def _findings(results: list[Estimate], name: Callable[[Estimate], str]) -> list[tuple[str, Finding]]:
    """A finding that several results share is given once."""
    groups: dict[str, tuple[Finding, list[Estimate]]] = {}
    for result in results:
        for finding in result.findings:
            # One note stands for its like, whose figures differ little.
            key = finding.code if finding.severity == "info" else finding.message
            groups.setdefault(key, (finding, []))[1].append(result)
    devices = {result.device for result in results}

    def subject(finding: Finding, owners: list[Estimate]) -> str:
        if any(finding.message not in [other.message for other in each.findings] for each in owners):
            more = len(owners) - 1
            return f"{_title(owners[0], name)} (and {more} more, with other figures)"
        if len(owners) == len(results):
            return ""
        everywhere = len(owners) == len(set(map(name, owners))) * len(devices)
        titles = list(dict.fromkeys(name(each) if everywhere else _title(each, name) for each in owners))
        return "; ".join(titles[:3]) + (f" and {len(titles) - 3} more" if len(titles) > 3 else "")

    return [(subject(finding, owners), finding) for finding, owners in groups.values()]


def _modules(results: list[Estimate], view: View) -> list[Block]:
    first = results[0]
    costs = [(result.device, {each.name: each for each in result.modules}) for result in results]

    def row(name: str) -> Fields:
        return [
            (phase + f" on {device}" * (len(costs) > 1), "s", getattr(cost.get(name), field, None))
            for device, cost in costs
            for phase, field in (("Forward", "forward_s"), ("Backward", "backward_s"))
        ]

    times = {each.name: each.forward_s + each.backward_s for each in first.modules}
    classes = {each.name: each.class_name for each in first.modules}
    most = None if view.limit is None else max(view.limit, _MOST_MODULES)
    return module_tree("Modules", times, "s", row, view, classes=classes, most=most, on=first.device)


def _order(result: Estimate, view: View) -> Table:
    order = result.module_order
    lists = (order.forward_pre, order.forward_post, order.backward_pre, order.backward_post)
    titles = ("Forward: entered", "Forward: left", "Backward: entered", "Backward: left")
    rows: list[Fields] = [
        [(title, "text", name) for title, name in zip(titles, names, strict=True)]
        for names in zip_longest(*(filter(view.shows, each) for each in lists))
    ]
    return table("Module order", rows, view.limit)


def _operators(result: Estimate, view: View) -> Iterator[Block]:
    if not result.step_s:
        return
    rows: list[Fields] = [
        [
            *shape_fields(each),
            ("Time", "s", each.total_s),
            ("Share", "share", each.total_s / result.step_s),
            ("Bound", "text", each.bound),
        ]
        for each in result.operators
    ]
    yield table(f"Operators on {result.device}", rows, view.limit)
    points = [
        parts.RooflinePoint(f"{each.name} {each.shapes}", each.flops, each.bytes, each.total_s)
        for each in result.operators
        if each.flops and each.bytes and each.total_s
    ]
    yield parts.Roofline(
        f"Roofline on {result.device}", points, result.peak_flops_per_s, result.peak_bytes_per_s
    )
    curve = result.memory_curve
    layers = [(role.replace("_", " "), list(map(float, sizes))) for role, sizes in curve.bytes.items()]
    yield parts.Areas(f"Memory over the step on {result.device}", "Time", "s", curve.at_s, "bytes", layers)
