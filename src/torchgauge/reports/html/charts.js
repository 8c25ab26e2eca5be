// Draws the figures that the page holds as data. Only the theme and the width are decided here.
"use strict";

(() => {
  const [NARROW, BROAD] = [400, 900];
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

  function draw(plot, { data, layout, narrow, broad }) {
    const fitted = { ...structuredClone(layout), template: theme(), width: plot.clientWidth, height: plot.clientHeight };
    const changes = plot.clientWidth < NARROW ? narrow : plot.clientWidth > BROAD ? broad : {};
    for (const axis in changes) Object.assign(fitted[axis], changes[axis]);
    if (matchMedia("(pointer: coarse)").matches) fitted.dragmode = false; // A finger scrolls the page.
    return Plotly.react(plot, data, fitted, config);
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
