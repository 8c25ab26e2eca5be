"""Reports in real Chromium, with the network off."""

import os
import re
from itertools import pairwise
from pathlib import Path

import pytest

import torchgauge as tg
from torchgauge.records.base import Failure
from torchgauge.reports import document as d
from torchgauge.reports import encode, html
from torchgauge.reports.html import notebook

CHARTS = {
    "bench": ["Time per call by size", "Speed-up over python by size", "Time per call, every sample"],
    "profile": ["in pieces against whole", "Time by module", "Roofline", "Memory on cpu"],
    "trace": ["Steps", "Time by module", "Memory on cpu"],
    "trace-gpu": ["Where a step goes"],
    "diff-traces": ["Causes", "Every step"],
    "diff-results": ["Speed-up of the later run"],
    "estimate": ["Step time", "Peak memory", "Time by module", "Roofline on t4", "Memory over the step"],
    "devices": [],
    "calibrate": [],
}
MARKS = ".scatterlayer .point, .scatterlayer .js-line, .barlayer .point, .iciclelayer .slice"
FITS = "document.documentElement.scrollWidth <= innerWidth"


def first_cells(page):
    return page.locator("tbody tr:visible td:first-child").all_inner_texts()


def table_page(*tables):
    return html.render(d.Document("title", [], list(tables)))


@pytest.mark.parametrize("name", CHARTS)
def test_each_kind_opens_with_its_conclusion_first_and_its_charts_drawn(show, saved, name):
    record = tg.load(saved(name))
    page = show(encode(record, "html"))
    conclusion = page.locator(".conclusion")
    assert conclusion.bounding_box()["y"] < 150
    assert conclusion.locator("p").first.inner_text()[:100] in repr(record)
    titles = page.locator("figure h3").all_inner_texts()
    assert [each for each in CHARTS[name] if not any(title.startswith(each) for title in titles)] == []
    assert page.eval_on_selector_all(".plot", f"plots => plots.every(p => p.querySelector('{MARKS}'))")
    assert page.locator("tbody tr:visible").count() and page.evaluate(FITS)


def test_a_sweep_is_drawn_at_its_values_with_its_crossover_and_fits_a_phone(show, bench_of):
    record = bench_of({1: {"a": 1e-3, "b": 2e-3}, 2: {"a": 2e-3, "b": 2e-3}, 4: {"a": 4e-3, "b": 2e-3}})
    page = show(encode(record, "html"))
    data, layout = page.eval_on_selector(".plot", "plot => [plot.data, plot.layout]")
    assert [line["x"] for line in data] == [[1, 2, 4]] * 2 and layout["yaxis"]["ticksuffix"] == " ms"
    assert [y for line in data for y in line["y"]] == pytest.approx([1, 2, 4, 2, 2, 2], rel=0.01)
    assert [(shape["x0"], shape["x1"]) for shape in layout["shapes"]] == [(1, 4)]
    assert page.locator(".plot .annotation-text").first.text_content() == "b takes over"

    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 380, "height": 800})
    page.wait_for_selector("body:not([aria-busy]) .plot svg[width^='3']")
    page.wait_for_selector("body:not([aria-busy])")
    assert page.evaluate(FITS)
    assert page.eval_on_selector(".plot", "plot => plot._fullLayout.paper_bgcolor") != "#fff"


def test_names_stay_text_in_every_block_chart_and_hover(show, awkward_names):
    names, one = awkward_names, d.Range(2.0, 1.0, 3.0)
    ones = [1.0] * len(names)
    lines = [(name, [d.Range(at, at, at)] * 2) for at, name in enumerate(names, 1)]
    charts = [
        d.Intervals(names[0], "times", [(name, one) for name in names], 1.0),
        d.Distributions(names[1], "s", [(name, [1.0, 2.0]) for name in names]),
        d.Waterfall(names[2], "delta_us", [(name, 1.0) for name in names]),
        d.Bars(names[3], "s", names, [(names[0], ones)]),
        d.Curves("", names[2], [1.0, 2.0], "s", lines, [(0, 1, names[0])]),
        d.Roofline("", [d.RooflinePoint(name, 2.0**at, 1, 1) for at, name in enumerate(names)], 1e3, 1e3),
        d.Icicle("", "s", [(name.replace(".", ""), 1.0) for name in names]),
        d.Areas("", names[2], "s", [0.0, 1.0, 2.0], "bytes", [(name, [1.0] * 3) for name in names]),
    ]  # fmt: skip
    rows = [[name, d.Marked(name, "bad")] for name in names]
    blocks = [
        *map(d.Heading, names),
        *map(d.Text, names),
        d.Table(names[0], [d.Column(names[0]), d.Column(names[2])], rows, note=names[2]),
        d.Findings([(name, Failure("exception", name, name).finding()) for name in names]),
        *(block for chart in charts for block in (chart, d.Text(""))),
    ]
    page = show(html.render(d.Document(f"</title>{names[0]}", names, blocks, names[2])))

    assert page.title().startswith(f"</title>{names[0]}")
    for place in (".conclusion p", "h2", "td:first-child", "td .mark", "pre"):
        assert [text.strip() for text in page.locator(place).all_text_contents()] == names
    plots = page.locator(".plot").all()
    for plot in plots[:4]:
        assert plot.locator(".ytick text").all_text_contents()[: len(names)] == names
    assert plots[4].locator(".xtitle, .annotation-text").all_text_contents() == [names[2], names[0]]
    assert page.locator("figure").nth(4).locator("li").all_text_contents() == names

    def hovered(plot, marks):
        texts = []
        plot.scroll_into_view_if_needed()
        for box in plot.locator(marks).evaluate_all("all => all.map(each => each.getBoundingClientRect())"):
            page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
            # plotly answers at most every 50 ms, so wait for a label other than the last one.
            label = "document.querySelector('.hovertext')?.textContent"
            page.wait_for_function(f"last => ![undefined, last].includes({label})", arg=(texts or [""])[-1])
            texts.append(page.locator(".hovertext").text_content())
        page.mouse.move(0, 0)
        page.wait_for_selector(".hovertext", state="detached")
        return "\n".join(texts)

    marks = [
        ".point:nth-child(2)", ".trace:nth-child(even) .point", ".point", ".point",
        ".point:first-child", ".point", ".slice:not(:first-child) path", ".trace:last-child .js-line",
    ]  # fmt: skip
    for chart, plot, mark in zip(charts, plots, marks, strict=True):
        text = hovered(plot, mark).replace(".", "")
        assert [name for name in names if name.replace(".", "") not in text] == [], type(chart)
    assert page.evaluate("window.ran") is None and not page.locator("img, b, .plot a").count()


def test_tables_sort_by_value_and_keep_blanks_and_totals_last(show):
    rows = [["k10", 2e-3], ["k9", None], ["k1", 900e-6], ["k2", 1.5], ["total", 1.5029]]
    page = show(table_page(d.Table("t", [d.Column("name"), d.Column("time", "s")], rows, totals=1)))
    for column, expected in [
        ("time", "k2 k10 k1 k9"),
        ("time", "k1 k10 k2 k9"),
        ("time", "k10 k9 k1 k2"),
        ("name", "k1 k2 k9 k10"),
    ]:
        page.get_by_role("button", name=column).click()
        assert first_cells(page) == expected.split()
    assert page.locator("tr").last.inner_text().startswith("total")


def test_search_reaches_rows_that_are_not_shown_yet_in_one_table_or_all(show):
    columns = [d.Column("name"), d.Column("calls", "count")]
    kernels = d.Table("Kernels", columns, [[f"kernel<float, {n}>", n] for n in range(700)])
    page = show(table_page(kernels, d.Table("Operators", columns, [["aten::mm", 1], ["float", 2]])))
    assert len(first_cells(page)) == 15 + 2
    page.get_by_role("button", name="Show 500 more").click()
    page.get_by_role("button", name="Show all").click()
    assert len(first_cells(page)) == 700 + 2

    page.get_by_label("Search Kernels").fill("FLOAT, 699>")
    assert first_cells(page) == ["kernel<float, 699>", "aten::mm", "float"]
    page.get_by_label("Search Kernels").fill("")
    for words, expected in [("::mm", ["aten::mm"]), ("operators float", ["float"]), (".*", [])]:
        page.get_by_label("Search all tables").fill(words)
        assert first_cells(page) == expected
        assert page.locator("#nothing").is_visible() == (not expected)


def test_a_tree_folds_sorts_within_parents_and_shows_a_match_with_its_ancestors(show):
    rows = [["net", 9], ["a", 3], ["deep", 1], ["b", 6], ["loss", 10]]
    page = show(
        table_page(d.Table("t", [d.Column("module"), d.Column("time", "s")], rows, None, [0, 1, 2, 1, 0]))
    )
    page.get_by_role("button", name="time").click()
    assert first_cells(page) == ["loss", "net", "b", "a", "deep"]
    page.locator(".fold").first.click()
    assert first_cells(page) == ["loss", "net"]
    page.get_by_label("Search all tables").fill("deep")
    assert first_cells(page) == ["net", "a", "deep"]


def test_a_notebook_fragment_shows_names_as_text_and_leaves_the_page_alone(show, bench_of, awkward_names):
    fragment = bench_of({1: dict.fromkeys(awkward_names, 1e-3)})._repr_html_()
    assert not re.search("<(script|style|link)", fragment)
    page = show(f"<meta charset=utf-8>{fragment}<p id=next>next cell</p>")
    assert first_cells(page) == awkward_names
    assert page.evaluate("window.ran") is None and page.locator("body > #next").count() == 1


def test_a_notebook_fragment_of_a_huge_record_is_small_and_says_so():
    tables = [d.Table("t", [d.Column("name")], [["x" * 5000]] * 1000) for _ in range(100)]
    fragment = notebook.render(d.Document("title", [], tables))
    assert len(fragment) < 50_000 and "980 more rows" in fragment and "94 more tables" in fragment


def on_phone(show, markup):
    show("<body>").set_viewport_size({"width": 390, "height": 800})
    return show(markup)


def test_a_full_name_opens_on_a_click_and_when_a_search_finds_it(show):
    full = "void at::native::kernel<4, </code>Functor<float>>(int)"
    rows = [[d.Named("kernel", full)], [d.Named("plain", "plain")]]
    page = show(table_page(d.Table("t", [d.Column("name")], rows)))
    assert first_cells(page) == ["kernel", "plain"]
    page.get_by_label("Search all tables").fill("functor<float>")
    assert [text.split("\n") for text in first_cells(page)] == [["kernel", full]]
    page.get_by_label("Search all tables").fill("")
    assert first_cells(page) == ["kernel", "plain"]
    page.locator("summary").click()
    assert page.locator("code").inner_text() == full


def test_a_real_traces_kernels_are_found_by_their_full_names(show):
    path = Path(os.environ.get("TORCHGAUGE_DATA", ""), "gpu_runs/traces/planted_unfused.json.gz")
    if not path.exists():
        pytest.skip("needs the GPU traces in TORCHGAUGE_DATA")
    record = tg.trace(path)
    name = max((each.name for each in record.results[0].kernels), key=len)
    page = on_phone(show, encode(record, "html"))
    page.get_by_label("Search all tables").fill(name)
    assert name in page.locator("code:visible").all_inner_texts() and page.evaluate(FITS)


def test_search_finds_a_module_by_its_dotted_path(show):
    paths = ["net", "net.h", "net.h.0", "net.h.0.attn", "net.h.1", "net.h.1.attn", "net.h.1.mlp"]
    rows = [[d.Named(path.rpartition(".")[2].replace("1", "1 (Block)"), path)] for path in paths]
    page = show(table_page(d.Table("t", [d.Column("module")], rows, None, [p.count(".") for p in paths])))
    page.get_by_label("Search all tables").fill("h.1.attn")
    assert first_cells(page) == ["net", "h", "1 (Block)", "attn"]


def test_rows_agree_with_the_search_box_after_back(show, tmp_path):
    page = show(table_page(d.Table("t", [d.Column("name")], [["one"], ["two"]])))
    page.get_by_label("Search all tables").fill("two")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_function("() => document.querySelector('#search').value === 'two'")
    page.wait_for_selector("body.searching")
    assert first_cells(page) == ["two"]


def test_on_a_phone_what_names_a_row_stays_in_sight(show):
    columns = [d.Column("case"), d.Column("device"), *(d.Column(f"time{n}", "s") for n in range(9))]
    rows = [["a_long_name_" * 4, device, *[1e-3] * 9] for device in ("t4", "h100")]
    page = on_phone(show, table_page(d.Table("t", columns, rows)))
    page.eval_on_selector(".scroll", "box => box.scrollLeft = box.scrollWidth")
    assert [text.split() for text in first_cells(page)] == [row[:2] for row in rows]
    name, last = (page.locator("td").nth(at).bounding_box() for at in (0, -1))
    assert name["x"] > 0 and name["x"] + name["width"] <= last["x"] and last["x"] + last["width"] < 390


def boxes(plot, selector):
    return plot.locator(selector).evaluate_all("all => all.map(each => each.getBoundingClientRect())")


@pytest.mark.parametrize("phone", [True, False])
def test_labels_tell_rows_apart_and_never_overlap(show, phone):
    names = [
        f"train_a_long_model attention=flash, batch={n}, dtype=bfloat16, checkpointing=True on {device}"
        for n in range(13)
        for device in ("a100-sxm-40", "a100-sxm-80")
    ]
    sizes = [2.0**20 * (900 + n) for n in range(26)]
    charts = [
        d.Bars("Peak memory", "bytes", names, [("all", sizes)]),
        d.Intervals("Step", "s", [(name, d.Range(*[2e-5 * 1.4**n] * 3)) for n, name in enumerate(names)]),
        d.Bars("Steps", "s", [f"ProfilerStep#{n}" for n in range(1000, 1100)], [("all", [1.0] * 100)]),
    ]
    markup = html.render(d.Document("title", [], charts))
    page = on_phone(show, markup) if phone else show(markup)
    plots = page.locator(".plot").all()
    for plot in plots:
        ticks = sorted(boxes(plot, ".xtick text"), key=lambda box: box["left"])
        assert ticks[1:] and all(a["right"] < b["left"] for a, b in pairwise(ticks))
    for plot in plots[:2]:
        for name, label in zip(names, plot.locator(".ytick text").all_text_contents(), strict=True):
            assert re.search(r"batch=\d+", name)[0] in label and name[-11:] in label
        rows = boxes(plot, ".ytick text")
        assert all(a["bottom"] <= b["top"] for a, b in pairwise(rows))
        assert min(box["left"] for box in rows) >= plot.bounding_box()["x"]


def test_a_deep_models_chart_names_its_layers_on_a_phone(show):
    values = [("net", 100.0), ("net.layers", 96.0), ("net.head", 4.0)]
    parts = {"": 3.0, ".attn": 1.2, ".attn.qkv": 1.0, ".mlp": 1.6, ".norm": 0.02}
    values += [(f"net.layers.{n}{part}", value) for n in range(32) for part, value in parts.items()]
    page = on_phone(show, html.render(d.Document("title", [], [d.Icicle("Modules", "s", values)])))
    shown = page.locator("text.slicetext").evaluate_all(
        "all => all.filter(each => each.getBoundingClientRect().width).map(each => each.textContent)"
    )
    assert {"0–3196.0 s", "attn38.4 s", "mlp51.2 s", "qkv32.0 s"} <= set(shown)
    assert "norm" in page.locator(".legend li").all_inner_texts()


def test_an_interval_from_too_few_rounds_does_not_stretch_a_chart(show, bench_of):
    record = bench_of({size: {"a": [1.0, 1.01], "b": [0.07, 3.4]} for size in (1, 2)})
    page = show(encode(record, "html"))
    ends = page.eval_on_selector_all(
        ".plot",
        """plots => plots.flatMap(({_fullLayout: {xaxis, yaxis}}) =>
            [xaxis, yaxis].flatMap(axis => axis.range.map(end => axis.r2d(end))))""",
    )
    assert max(ends) < 10 and "too few rounds" in page.locator("figure .hint").first.inner_text()
