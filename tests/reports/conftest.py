import shutil
from pathlib import Path

import pytest

import torchgauge as tg
from torchgauge.measure import stats, sweeps
from torchgauge.records.bench import CaseResult, Interval

RESULTS = Path(__file__).parents[1] / "fixtures" / "results"
SAVED = sorted(RESULTS.glob("schema-*/*.json"))


@pytest.fixture(params=SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def each_saved(request):
    """The path of every saved result in turn."""
    return request.param


@pytest.fixture(scope="session")
def saved():
    """`saved("bench")` is the path of that saved result."""
    return lambda name: RESULTS / "schema-1" / f"{name}.json"


@pytest.fixture(scope="session")
def awkward_names():
    """Names that mean something to HTML, plotly, Markdown, rich or a spreadsheet."""
    return [
        "</script><script>window.ran=1</script>",
        "kernel<float, 4>",
        "<img src=x onerror=window.ran=1>",
        "<b>a</b><br>&amp; &lt;",
        "<!-- %{x} $a_b$ {{7*7}}",
        "a|b `c` *d* _e_ [f](g) \\",
        "[bold red]x[/] :smile: @all #1",
        '=1+1, "naïve" 名前',
    ]


@pytest.fixture
def bench_of(saved):
    """A bench record from `{size: {variant: seconds}}`. Seconds may be a list, with one per process."""

    def case(size, variant, seconds):
        each = seconds if isinstance(seconds, list) else [seconds * (1 + n / 1000) for n in range(4)]
        samples = [[time, time] for time in each]
        time = stats.time_interval(samples)
        return CaseResult(
            workload="w", point={"size": size}, variant={"way": variant}, status="ok", samples_s=samples,
            median_s=time.value, low_s=time.low, high_s=time.high, verdict="baseline",
            speedup=Interval(1, 1, 1),
        )  # fmt: skip

    def build(times):
        record = tg.load(saved("bench"))
        record.results = [case(size, *pair) for size, point in times.items() for pair in point.items()]
        for baseline, *others in record.points():
            for each in others:
                each.speedup = stats.speedup(baseline.samples_s, each.samples_s)
                each.verdict = stats.verdict(each.speedup, 0.02)
        record.crossovers = sweeps.crossovers(record.points(), 0.02)
        return record

    return build


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        started = driver.chromium.launch(executable_path=program, timeout=300_000)
        context = started.new_context(offline=True, viewport={"width": 1200, "height": 900})
        context.set_default_timeout(300_000)
        yield context
        started.close()


@pytest.fixture
def show(browser, tmp_path):
    """Open HTML as a file, with the network off. The test fails on any complaint or further request."""
    page, path, trouble = browser.new_page(), tmp_path / "report.html", []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))

    def open_page(html):
        path.write_bytes(html if isinstance(html, bytes) else html.encode())
        page.goto(path.as_uri())
        page.wait_for_selector("body:not([aria-busy])")
        return page

    yield open_page
    page.close()
    assert not trouble
