// Sorting, searching and folding. Every row is in the page already, and a flat table is a tree of one level.
"use strict";

(() => {
  const PAGE = 500; // Rows are revealed a page at a time, since laying out thousands takes seconds.
  const everywhere = document.getElementById("search");
  const wordsOf = (input) => (input?.value ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const collator = new Intl.Collator("en", { numeric: true });

  function readTree(body) {
    const roots = [];
    const path = [];
    for (const row of [...body.rows]) {
      const node = { row, depth: Number(row.dataset.indent ?? 0), children: [], open: true };
      while (path.length && path.at(-1).depth >= node.depth) path.pop();
      const parent = path.at(-1);
      const name = row.cells[0];
      node.path = name.title || (parent ? `${parent.path}.${name.textContent}` : "") || name.textContent;
      (parent?.children ?? roots).push(node);
      path.push(node);
    }
    return roots;
  }

  function flatten(nodes, order = (siblings) => siblings, into = []) {
    for (const node of order(nodes)) {
      into.push(node);
      flatten(node.children, order, into);
    }
    return into;
  }

  // Numbers go by their raw value, then text; blanks are last in both directions.
  function byColumn(column, sign) {
    const key = (node) => {
      const cell = node.row.cells[column];
      const { value } = cell.dataset;
      if (value !== undefined) return { node, rank: 0, value: Number(value) };
      return { node, rank: cell.textContent ? 1 : 2, value: cell.textContent };
    };
    const compare = (a, b) =>
      a.rank - b.rank || sign * (a.rank ? collator.compare(a.value, b.value) : a.value - b.value);
    return (siblings) => siblings.map(key).sort(compare).map(({ node }) => node);
  }

  // A row is found if it holds every word, in its cells or its dotted path, and its ancestors are shown with it.
  function find(nodes, words, found) {
    let any = false;
    for (const node of nodes) {
      node.text ??= textOf(node.row);
      if (find(node.children, words, found) || words.every((word) => holds(node, word))) {
        found.add(node);
        any = true;
      }
    }
    return any;
  }

  function textOf(element) {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    const pieces = [];
    while (walker.nextNode()) pieces.push(walker.currentNode.data);
    return pieces.join("\n").toLowerCase();
  }

  // Only a dotted word is sought in the path, or a module's name would find all that lies within it.
  function holds(node, word) {
    return node.text.includes(word) || (word.includes(".") && node.path.toLowerCase().includes(word));
  }

  // A full name opens while it holds a word that the short one lacks.
  function reveal(row, words) {
    for (const details of row.querySelectorAll("details")) {
      const [short, full] = Array.from(details.children, textOf);
      const wanted = words.some((word) => full.includes(word) && !short.includes(word));
      if (wanted || details.revealed) details.open = details.revealed = wanted;
    }
  }

  function unfolded(nodes, found) {
    for (const node of nodes) {
      found.add(node);
      if (node.open) unfolded(node.children, found);
    }
  }

  // Open as many whole levels as fit in `room` rows.
  function foldToFit(roots, room) {
    let level = roots;
    for (room -= level.length; level.length; ) {
      const next = level.flatMap((node) => node.children);
      room -= next.length;
      for (const node of level) node.open = room >= 0;
      level = next;
    }
  }

  function enhance(section) {
    const body = section.querySelector("tbody");
    const search = section.querySelector("input");
    const more = section.querySelector(".more");
    const [status, button] = more.children;
    const title = section.querySelector("h3")?.textContent.toLowerCase() ?? "";
    const roots = readTree(body);
    const first = Number(section.dataset.first);
    let nodes = flatten(roots);
    let limit = nodes.length > 2 * first ? first : PAGE;

    function update() {
      // A table whose title holds a word needs no row to repeat it.
      const words = [...wordsOf(search), ...wordsOf(everywhere).filter((word) => !title.includes(word))];
      const found = new Set();
      if (words.length) find(roots, words, found);
      else unfolded(roots, found);
      let shown = 0;
      for (const node of nodes) {
        const hidden = !found.has(node) || shown >= limit;
        if (!hidden) shown += 1;
        if (!hidden) reveal(node.row, words);
        if (node.row.hidden !== hidden) node.row.hidden = hidden;
        node.fold?.setAttribute("aria-expanded", words.length > 0 || node.open);
      }
      section.hidden = !found.size && !wordsOf(search).length;
      const rest = found.size - shown;
      const count = (number) => number.toLocaleString("en");
      more.hidden = !rest && !wordsOf(search).length;
      status.textContent = `${count(shown)} of ${count(found.size)} ${words.length ? "matching " : ""}rows`;
      button.hidden = !rest;
      button.textContent = rest > PAGE ? `Show ${PAGE} more` : "Show all";
      section.querySelector(".scroll").classList.toggle("tall", shown > 3 * first);
    }

    if (nodes.length > roots.length) {
      limit = PAGE;
      foldToFit(roots, 2 * first);
      for (const node of nodes.filter(({ children }) => children.length)) {
        node.fold = Object.assign(document.createElement("button"), { className: "fold", ariaLabel: "Children" });
        node.fold.addEventListener("click", () => {
          node.open = !node.open;
          update();
        });
        node.row.cells[0].prepend(node.fold);
      }
    }

    const headers = [...section.querySelectorAll("th")];
    headers.forEach((header, column) => {
      // Numbers start with the largest, and a third click restores the report's own order.
      const cycle = header.classList.contains("n") ? ["descending", "ascending"] : ["ascending", "descending"];
      header.addEventListener("click", () => {
        const direction = cycle[cycle.indexOf(header.getAttribute("aria-sort")) + 1];
        for (const each of headers) each.removeAttribute("aria-sort");
        if (direction) header.setAttribute("aria-sort", direction);
        nodes = flatten(roots, direction && byColumn(column, direction === "ascending" ? 1 : -1));
        body.replaceChildren();
        update();
        for (const { row } of nodes) body.append(row);
      });
    });
    for (const input of [search, everywhere]) input?.addEventListener("input", update);
    button.addEventListener("click", () => {
      limit += PAGE;
      update();
    });
    update();
  }

  document.querySelectorAll("section.table").forEach(enhance);
  everywhere?.addEventListener("input", () => {
    document.body.classList.toggle("searching", wordsOf(everywhere).length > 0);
    document.getElementById("nothing").hidden = !!document.querySelector("section.table:not([hidden])");
  });
  // After Back or a reload, the browser refills the boxes without an event, around the time of `pageshow`.
  const refresh = () => document.querySelectorAll("input").forEach((input) => input.dispatchEvent(new Event("input")));
  addEventListener("pageshow", () => setTimeout(refresh));
})();
