"""The tables of a trace's collectives, and of those that several ranks share."""

from torchgauge.records.trace import CollectiveRow, LateRank, MatchedCollective, TraceRecord, TraceResult
from torchgauge.reports.blocks import Fields, table
from torchgauge.reports.document import Table, View

_LARGE_BYTES = 1 << 20


def of_trace(result: TraceResult, view: View) -> Table:
    def row(each: CollectiveRow) -> Fields:
        rate, link = each.bus_bytes_per_s, each.link_bytes_per_s
        large = (each.bytes or 0) >= _LARGE_BYTES
        return [
            *_kind(each),
            ("Total", "us", each.total_us),
            ("Mean", "us", each.total_us / (each.calls or 1)),
            ("Bus bandwidth", "bytes_per_s", rate),
            ("Link should give", "bytes_per_s", link),
            ("Of link", "share", rate / link if rate and link and large else None),
        ]

    note = "These times include waiting for other ranks; pass all ranks' traces to tell that from transfer."
    if any(each.link_bytes_per_s for each in result.collectives):
        note += " The link is this GPU's usual one, with eight to a node. Only tens of MiB can fill it."
    if any(each.bytes is None and each.name != "barrier" for each in result.collectives):
        note += " A size is blank where the trace has no caller for the kernel, or no shapes."
    if any(each.bytes and each.ranks is None for each in result.collectives):
        note += " Ranks are blank where the trace does not say which group ran it."
    return table("Collectives, whole trace", map(row, result.collectives), view.limit, note)


def across_ranks(record: TraceRecord, view: View) -> list[Table]:
    def matched(each: MatchedCollective) -> Fields:
        return [
            *_kind(each),
            ("Waiting", "us", each.waiting_us),
            ("Transfer", "us", each.transfer_us),
            ("Bus bandwidth", "bytes_per_s", each.bus_bytes_per_s),
        ]

    def late(each: LateRank) -> Fields:
        return [
            ("Rank", "text", str(each.rank)),
            ("Calls", "count", each.calls),
            ("Others wait", "us", each.delay_us),
            ("It spent longer", "text", each.doing),
            ("By", "us", each.doing_us),
        ]

    note = "Transfer is the time on the rank that came last. Waiting is what the mean rank takes beyond that."
    hidden = "Compute may hide a wait, so a late rank need not be a straggler."
    if any(each.ranks_given < (each.ranks or 0) for each in record.matched_collectives):
        note += " Ranks are missing, so transfer may still hold some waiting for those."
        hidden += " This is the last of the ranks given, and all may have waited for one that is missing."
    if any(each.ranks is None for each in record.matched_collectives):
        note += " Where ranks are blank, only those in all the same groups are compared,"
        note += " so transfer may still hold waiting for the others."
    return [
        table("Collectives across ranks", map(matched, record.matched_collectives), view.limit, note),
        table("Who came last, per step", map(late, record.late_ranks), view.limit, hidden),
    ]


def _kind(row: CollectiveRow | MatchedCollective) -> Fields:
    return [
        ("Collective", "text", row.name),
        ("Size", "bytes", row.bytes),
        ("Ranks", "count", row.ranks),
        ("Calls", "count", row.calls),
    ]
