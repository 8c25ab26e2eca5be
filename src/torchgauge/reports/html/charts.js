// Draws the figures that the page holds as data. Only the theme and the width are decided here.
"use strict";

(() => {
  const [NARROW, BROAD, TICK_GAP] = [470, 900, 8];
  const figures = JSON.parse(document.getElementById("figures").textContent);
  const plots = [...document.querySelectorAll(".plot")];
  const config = { displayModeBar: false, showTips: false, typesetMath: false, showAxisRangeEntryBoxes: false };

  function theme() {
    const style = getComputedStyle(document.body);
    const [card, text, soft, line] = ["card", "text", "soft", "line"].map((name) =>
      style.getPropertyValue(`--${name}`).trim(),
    );
    const font = { family: style.fontFamily, size: 12, color: text };
    const axis = {
      automargin: true, ticklabelstandoff: 5, gridcolor: line, zerolinecolor: soft, linecolor: line,
      tickfont: { color: soft }, title: { font: { size: 12, color: soft }, standoff: 8 },
    };
    return {
      data: { icicle: [{ marker: { line: { color: card, width: 1 } } }] },
      layout: {
        font, xaxis: axis, yaxis: axis, showlegend: false, hovermode: "closest",
        paper_bgcolor: card, plot_bgcolor: card, margin: { l: 4, r: 12, t: 8, b: 26 },
        hoverlabel: { bgcolor: card, bordercolor: soft, font, align: "left" },
        annotationdefaults: { showarrow: false },
      },
    };
  }

  async function draw(plot, { data, layout, narrow, broad }) {
    const { frame, trace, ...axes } = plot.clientWidth < NARROW ? narrow : plot.clientWidth > BROAD ? broad : {};
    plot.dataset.height ??= plot.clientHeight;
    const height = frame?.height ?? Number(plot.dataset.height);
    plot.style.height = `${height}px`;
    const fitted = { ...structuredClone(layout), template: theme(), width: plot.clientWidth, height };
    for (const axis in axes) Object.assign(fitted[axis], axes[axis]);
    if (matchMedia("(pointer: coarse)").matches) fitted.dragmode = false; // A finger scrolls the page.
    const first = !plot.on;
    await Plotly.react(plot, [{ ...data[0], ...trace }, ...data.slice(1)], fitted, config);
    const tidy = () => [thinTicks, keepInside].forEach((step) => step(plot));
    if (first) plot.on("plotly_afterplot", tidy);
    tidy();
  }

  // plotly lets level labels run into each other, so keep every second or third, or as many as have room.
  function thinTicks(plot) {
    if (plot.layout.xaxis?.tickangle !== 0) return;
    const ticks = [...plot.querySelectorAll(".xtick")]
      .map((tick) => ({ tick, box: tick.getBoundingClientRect() }))
      .sort((a, b) => a.box.left - b.box.left);
    const crowded = (step) =>
      ticks.some(({ box }, at) => at % step === 0 && ticks[at + step]?.box.left < box.right + TICK_GAP);
    let step = 1;
    while (crowded(step)) step += 1;
    ticks.forEach(({ tick }, at) => at % step && tick.remove());
  }

  // A label near the edge of a chart moves in, so that none of its words is cut off.
  function keepInside(plot) {
    const frame = plot.getBoundingClientRect();
    for (const label of plot.querySelectorAll(".annotation")) {
      label.removeAttribute("transform");
      const { left, right } = label.getBoundingClientRect();
      const shift = Math.max(frame.left - left, Math.min(frame.right - right, 0));
      if (shift) label.setAttribute("transform", `translate(${shift})`);
    }
  }

  let pass = 0;
  async function drawAll() {
    const mine = ++pass;
    document.body.setAttribute("aria-busy", true);
    for (const [index, plot] of plots.entries()) {
      await draw(plot, figures[index]).catch(console.error);
      await new Promise((resume) => setTimeout(resume)); // The page stays usable between charts.
      if (mine !== pass) return;
    }
    document.body.removeAttribute("aria-busy");
  }

  let width = document.body.clientWidth;
  new ResizeObserver(() => {
    if (width === document.body.clientWidth) return;
    width = document.body.clientWidth;
    drawAll();
  }).observe(document.body);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  drawAll();
})();
