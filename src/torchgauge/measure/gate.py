"""Two saved `bench` results: what became slower, and whether that fails a gate."""

from collections.abc import Iterator

from msgspec.structs import replace

from torchgauge.measure import drift, stats
from torchgauge.measure.checks import fingerprints
from torchgauge.records.base import name_labels
from torchgauge.records.bench import BenchRecord, CaseResult
from torchgauge.records.diff import CaseChange, DiffRecord
from torchgauge.records.environment import Environment
from torchgauge.records.findings import Code, Finding
from torchgauge.records.fingerprint import Fingerprint

# Options that change what a time means, rather than how exactly it is known.
_CONDITIONS = ("cold", "fresh_allocator")


def compare(
    before: BenchRecord, after: BenchRecord, names: list[str], fail_above: float | None
) -> DiffRecord:
    """A case has `regressed` if it is slower beyond doubt, and by more than `fail_above` percent."""
    old, new = ({each.key: each for each in record.results} for record in (before, after))
    pairs = [(old[key], new[key]) for key in new if key in old]
    timed = sum(_timed(ours) and _timed(theirs) for ours, theirs in pairs)
    conditions = [
        f"{name}: {was} to {now}"
        for name in _CONDITIONS
        if (was := getattr(before.options, name)) != (now := getattr(after.options, name))
    ]

    def same_inputs(ours: CaseResult, theirs: CaseResult) -> bool:
        devices = {_environment(*each).device.partition(":")[0] for each in ((before, ours), (after, theirs))}
        return before.options.seed == after.options.seed and len(devices) == 1

    limit = 0.0 if fail_above is None else 1 / (1 + fail_above / 100)
    margin = after.options.margin_percent / 100
    changes, differences = [], dict.fromkeys(conditions)
    for ours, theirs in pairs:
        moved = _environment(before, ours).changes(_environment(after, theirs))
        differences |= dict.fromkeys(moved)
        change = CaseChange(
            workload=theirs.workload,
            point=theirs.point,
            variant=theirs.variant,
            status_before=ours.status,
            status=theirs.status,
            before_s=ours.median_s,
            after_s=theirs.median_s,
            before_peak_bytes=ours.peak_bytes,
            after_peak_bytes=theirs.peak_bytes,
            agreement=theirs.agreement,
        )
        if _timed(ours) and _timed(theirs):
            change.before_mean_s, change.after_mean_s = drift.mean_s(ours), drift.mean_s(theirs)
            change.speedup, change.drift = drift.compare(ours, theirs, timed, same_environment=not moved)
            change.verdict = stats.verdict(change.speedup, margin)
            surely_slower = change.speedup.high < max(limit, 1 / (1 + margin))
            change.answer_change = _answer_change(ours, theirs, same_inputs(ours, theirs))
            slower = surely_slower and change.speedup.value < limit
            change.regressed = slower or change.answer_change is not None
        else:
            change.regressed = theirs.status != ours.status and theirs.status in ("failed", "mismatch")
        changes.append(change)

    lost = [old[key] for key in old if key not in new]
    lost += [ours for ours, theirs in pairs if ours.status == "ok" and theirs.status == "skipped"]
    added = [new[key] for key in new if key not in old]
    findings = [*_about_runs(list(differences), added, lost), *_about_cases(changes, limit)]
    findings += _about_answers([(*pair, same_inputs(*pair)) for pair in pairs if all(map(_timed, pair))])
    if not timed:
        message = "No case was timed in both results, so nothing could be compared."
        findings.append(Code.NOTHING_COMPARED.error(message, "Compare two runs of the same workload."))
    if not after.complete:
        message = f"{names[1]} is of a run that did not finish."
        findings.append(Code.INCOMPLETE.error(message, "Finish it with bench --resume."))
    wrong = any(each.status == "mismatch" for each in added)
    holds = after.complete and not wrong and not any(each.regressed for each in changes)
    return DiffRecord(
        files=names,
        results=changes,
        findings=findings,
        fail_above_percent=fail_above,
        passed=bool(timed) and (fail_above is None or holds),
    )


def case_name(case: CaseResult | CaseChange) -> str:
    return f"{case.workload} {name_labels(case.point | case.variant)}".strip()


def _timed(result: CaseResult) -> bool:
    return result.status == "ok" and result.median_s is not None


def _environment(record: BenchRecord, result: CaseResult) -> Environment:
    return record.machines.get(result.machine or "", record.environment)


def _prints(
    ours: CaseResult, theirs: CaseResult, same_inputs: bool
) -> tuple[Fingerprint, Fingerprint] | None:
    if not (ours.fingerprint and theirs.fingerprint):
        return None
    chaotic = any(
        (each.code, each.severity) == ("ill_conditioned", "warning")
        for each in ours.findings + theirs.findings
    )
    repeats = ours.fingerprint.repeats and same_inputs and not chaotic
    return replace(ours.fingerprint, repeats=repeats), theirs.fingerprint


def _answer_change(ours: CaseResult, theirs: CaseResult, same_inputs: bool) -> str | None:
    prints = _prints(ours, theirs, same_inputs)
    return fingerprints.change(*prints) if prints else None


def _about_answers(pairs: list[tuple[CaseResult, CaseResult, bool]]) -> Iterator[Finding]:
    """A variant that agrees with its baseline in both runs is covered by the baseline's fingerprint."""
    checked = {
        each[1].key
        for each in pairs
        if (both := _prints(*each))
        and fingerprints.comparable(*both)
        and all(map(fingerprints.telling, both))
    }
    covered = {
        theirs.point_key for _, theirs, _ in pairs if theirs.verdict == "baseline" and theirs.key in checked
    }
    unchecked = [
        (ours, theirs)
        for ours, theirs, _ in pairs
        if theirs.key not in checked
        and not (theirs.point_key in covered and ours.agreement == theirs.agreement == "confirmed")
    ]
    if old := [theirs for ours, theirs in unchecked if not (ours.fingerprint and theirs.fingerprint)]:
        text, evidence = _listed(old)
        message = f"Answers were not compared, since a result is older than fingerprints or has none: {text}."
        yield Code.ANSWERS_NOT_COMPARED.info(message, "Save a new baseline with bench.", evidence)
    if loose := [theirs for ours, theirs in unchecked if ours.fingerprint and theirs.fingerprint]:
        text, evidence = _listed(loose)
        message = f"Random numbers or rounding leave room for all but a gross change of answer: {text}."
        advice = "Use the same --seed and kind of device, seed every generator, and return more than a loss."
        yield Code.ANSWERS_NOT_COMPARED.info(message, advice, evidence)


def _listed(cases: list[CaseResult] | list[CaseChange]) -> tuple[str, dict[str, list[str]]]:
    names = list(map(case_name, cases))
    return "; ".join(names[:5]) + (f"; {len(names) - 5} more" if names[5:] else ""), {"cases": names}


def _about_runs(differences: list[str], added: list[CaseResult], lost: list[CaseResult]) -> Iterator[Finding]:
    if differences:
        message = f"The environments differ ({'; '.join(differences)}), so a change may not be the code's."
        advice = "Measure both versions on one machine, with the same libraries and options."
        yield Code.ENVIRONMENT_DIFFERS.warning(message, advice, {"changes": differences})
    if lost:
        text, evidence = _listed(lost)
        yield Code.CASES_LOST.warning(
            f"No longer measured: {text}.", "Check that this is intended.", evidence
        )
    if added:
        text, evidence = _listed(added)
        advice = "Save the new result as the next baseline."
        yield Code.CASES_ADDED.info(f"New, with nothing to compare with: {text}.", advice, evidence)
    if wrong := [each for each in added if each.status == "mismatch"]:
        text, evidence = _listed(wrong)
        yield Code.BROKEN.error(f"New, and giving another answer: {text}.", "Run bench on it.", evidence)


def _about_cases(changes: list[CaseChange], limit: float) -> Iterator[Finding]:
    if broken := [each for each in changes if each.regressed and not each.speedup]:
        text, evidence = _listed(broken)
        advice = "Open the later result with `torchgauge report` for the cause."
        yield Code.BROKEN.error(f"Now failing, or giving another answer: {text}.", advice, evidence)
    if changed := [each for each in changes if each.answer_change]:
        text, evidence = _listed(changed)
        message = f"Now giving another answer than before: {text}. In the first, {changed[0].answer_change}."
        advice = "If that is intended, save the new result as the baseline."
        yield Code.ANSWER_CHANGED.error(message, advice, evidence)
    if unknown := [each for each in changes if each.speedup and each.drift is None]:
        text, evidence = _listed(unknown)
        message = (
            f"The machine's drift is unknown, so {drift.UNKNOWN_DRIFT - 1:.0%} is allowed for it: {text}."
        )
        advice = "Reference kernels are not timed by tg.compare, nor in alternating rounds."
        yield Code.DRIFT_UNKNOWN.info(message, advice, evidence)
    if doubtful := [c for c in changes if c.speedup and not c.regressed and c.speedup.value < limit]:
        text, evidence = _listed(doubtful)
        message = f"Possibly past the gate, but the machine was too noisy to be sure: {text}."
        yield Code.NOISY.warning(message, "Measure again with more --rounds.", evidence)
