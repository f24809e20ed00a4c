// A table that can be searched, has pages, and keeps itself up to date without moving under the pointer.

import { action, h, heading, notify, poll, prose, refresh } from "./dom.js";
import { arrange, hasRows, holdHeights, watchPointer } from "./rows.js";

const PAGE = 50;

/**
 * `load(search, cursor, limit)` gives rows. `idOf(row)` tells them apart, and `cursorOf(row)` is the cursor after one.
 * `columns` maps each title to a function of a row and of `reload`. `above` is shown below the title.
 */
export async function listing({ signal, query }, { title, load, idOf, cursorOf = idOf, columns, empty, above }) {
  const cursors = [...(history.state?.cursors ?? [])];
  let next = null;
  let latest = 0;
  let isAskedFor = false;
  let typing;
  const body = h("tbody");
  const isPointedAt = watchPointer(body);
  const titles = Object.keys(columns).map((name) => h("th", { scope: "col", "data-name": name }, name));
  const head = h("thead", {}, h("tr", {}, titles));
  const nothing = h("p", { class: "empty dim", role: "status" });
  const waiting = h("span", { class: "dim waiting" });
  const field = h("input", {
    type: "search",
    value: query.get("search") ?? "",
    maxlength: 200,
    placeholder: "Search",
    "aria-label": `Search ${title}`,
    oninput,
  });
  const back = action("Previous", () => cursors.length && (cursors.pop(), turn()));
  const forth = action("Next", () => next && (cursors.push(next), turn()));
  const pages = h("div", { class: "row" }, back, forth);

  const cells = (row) =>
    Object.entries(columns).map(([name, cell]) =>
      h(
        "td",
        { "data-name": name },
        h(
          "div",
          {},
          cell(row, () => reload(true)),
        ),
      ),
    );

  /** With `mayWait`, rows under the pointer change only in place. */
  async function reload(mayWait = false) {
    const own = ++latest;
    isAskedFor ||= !mayWait; // a poll may overtake the search or the page that the user asked for
    const found = await load(field.value, cursors.at(-1), PAGE + 1);
    if (own !== latest) return;
    const rows = found.slice(0, PAGE);
    const old = new Map([...body.children].map((line) => [line.dataset.id, line]));
    const lines = rows.map((row) => old.get(idOf(row)) ?? h("tr", { "data-id": idOf(row) }));
    const mustWait = !isAskedFor && isPointedAt();
    isAskedFor = false;
    if (mustWait) holdHeights(body);
    lines.forEach((line, n) => refresh(line, rows[n], cells));
    for (const line of old.values()) line.classList.toggle("gone", !lines.includes(line));
    waiting.textContent = mustWait && !hasRows(body, lines) ? "Updates when the pointer leaves" : "";
    if (mustWait) return;
    arrange(body, lines);
    head.hidden = !rows.length;
    const isPastTheEnd = cursors.length > 0 && "No more are left.";
    refresh(nothing, rows.length ? "" : isPastTheEnd || (field.value.trim() ? "Nothing matches." : empty), prose);
    next = found.length > PAGE && cursorOf(rows.at(-1));
    back.ariaDisabled = String(!cursors.length);
    forth.ariaDisabled = String(!next);
    pages.hidden = !cursors.length && !next && !pages.contains(document.activeElement);
  }

  async function turn() {
    history.replaceState({ cursors }, ""); // so that Back and a reload return to this page
    await reload();
    scrollTo(0, 0);
    body.querySelector("a, button")?.focus({ preventScroll: true });
  }

  function oninput() {
    clearTimeout(typing);
    typing = setTimeout(() => {
      if (signal.aborted) return;
      cursors.length = 0;
      query.set("search", field.value);
      history.replaceState(null, "", `${location.hash.split("?")[0]}?${query}`);
      reload().catch((error) => notify(error.message));
    }, 150);
  }

  await reload();
  poll(signal, 2000, () => reload(true));
  return [
    h("div", { class: "row title" }, heading(title), waiting, field),
    above,
    h("div", { class: "card flush" }, h("table", { class: "listing", "aria-label": title }, head, body), nothing),
    pages,
  ];
}
