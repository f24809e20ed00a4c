// A table that can be searched, has pages, and keeps itself up to date.

import { h, heading, notify, poll, refresh } from "./dom.js";

const PAGE = 50;

/**
 * `load(search, cursor, limit)` gives rows, and `idOf(row)` the cursor after one. `columns` maps each title to a
 * function of a row and of `reload`.
 */
export async function listing({ signal, search }, { title, load, idOf, columns, empty }) {
  const cursors = [];
  const body = h("tbody");
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      Object.keys(columns).map((name) => h("th", { scope: "col" }, name)),
    ),
  );
  const nothing = h("p", { class: "empty dim", role: "status" });
  const pages = h("div", { class: "row" });
  const field = h("input", {
    type: "search",
    value: search,
    maxlength: 200,
    placeholder: "Search",
    "aria-label": `Search ${title}`,
    oninput,
  });
  let latest = 0;
  let typing;

  const cells = (row) =>
    Object.entries(columns).map(([name, cell]) => h("td", { "data-name": name }, h("div", {}, cell(row, reload))));
  const turn = (label, change) => h("button", { onclick: () => (change(), again()) }, label);
  const again = () => reload().catch((error) => notify(error.message));

  async function reload() {
    const own = ++latest;
    const found = await load(field.value, cursors.at(-1), PAGE + 1);
    if (own !== latest) return;
    const rows = found.slice(0, PAGE);
    // Row by row, so that a change in one takes the keyboard from no other.
    const old = new Map([...body.children].map((line) => [line.dataset.id, line]));
    const lines = rows.map((row) => old.get(idOf(row)) ?? h("tr", { "data-id": idOf(row) }));
    for (const line of old.values()) if (!lines.includes(line)) line.remove();
    lines.forEach((line, n) => {
      if (body.children[n] !== line) body.insertBefore(line, body.children[n] ?? null);
      refresh(line, rows[n], cells);
    });
    head.hidden = !rows.length;
    nothing.textContent = rows.length ? "" : field.value.trim() ? "Nothing matches." : empty;
    refresh(pages, [cursors.length, found.length > PAGE && idOf(rows.at(-1))], ([page, next]) => [
      page > 0 && turn("Previous", () => cursors.pop()),
      next && turn("Next", () => cursors.push(next)),
    ]);
  }

  function oninput() {
    clearTimeout(typing);
    typing = setTimeout(() => {
      if (signal.aborted) return;
      cursors.length = 0;
      history.replaceState(null, "", `${location.hash.split("?")[0]}?${new URLSearchParams({ search: field.value })}`);
      again();
    }, 150);
  }

  await reload();
  poll(signal, 2000, reload);
  const table = h("table", { "aria-label": title }, head, body);
  return [
    h("div", { class: "row title" }, heading(title), field),
    h("div", { class: "card flush" }, table, nothing),
    pages,
  ];
}
