// Build and refresh elements. Strings only ever become text nodes and attribute values.

const SVG_TAGS = new Set(["svg", "polygon"]);

export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const shown = new WeakMap();

/** Draws again only if `data` has changed, and keeps the keyboard's place. */
export function refresh(element, data, draw) {
  const text = JSON.stringify(data);
  if (shown.get(element) === text) return;
  shown.set(element, text);
  const controls = () => [...element.querySelectorAll("a, button, summary, input, select")];
  const place = controls().indexOf(document.activeElement);
  const label = (control) => control.ariaLabel ?? control.textContent;
  const focused = place >= 0 && label(document.activeElement);
  fill(element, draw(data));
  if (place < 0) return;
  const alike = controls().filter((control) => label(control) === focused);
  // A control that stands apart must not get the key press that was meant for another.
  const inPlace = controls()[place] ?? controls().at(-1);
  const fallback = inPlace?.matches(".apart") ? controls()[0] : inPlace;
  const next = alike.length === 1 ? alike[0] : (fallback ?? document.querySelector("h1"));
  next.focus({ preventScroll: true });
}

/** A message, with what it has between backticks as code. */
export const prose = (text) => text.split(/`([^`]+)`/).map((part, n) => (n % 2 ? h("code", {}, part) : part));

export function notify(text) {
  const notice = document.getElementById("notice");
  fill(notice, text && [h("span", {}, prose(text)), h("button", { onclick: () => notify("") }, "Dismiss")]);
}

const staleCauses = new Map();

/** Warns for as long as any `owner` has a `cause` why the page is not being updated. */
export function markStale(owner, cause) {
  if (cause) staleCauses.set(owner, cause);
  else staleCauses.delete(owner);
  refresh(document.getElementById("stale"), [...staleCauses.values()].at(0) ?? "", (first) =>
    first ? h("span", {}, prose(first), " What you see may be out of date.") : [],
  );
}

/** A button whose action runs once at a time, and whose failure is shown. */
export function action(label, run, attributes = {}) {
  async function onclick({ currentTarget: button }) {
    if (button.ariaBusy === "true") return;
    button.ariaBusy = "true";
    notify("");
    try {
      await run(button);
    } catch (error) {
      notify(error.message);
    } finally {
      button.ariaBusy = "false";
    }
  }
  return h("button", { type: "button", onclick, ...attributes }, label);
}

/** Calls `step` until it returns true or `signal` aborts. A fault of the server is shown for as long as it lasts. */
export async function poll(signal, milliseconds, step) {
  const owner = {};
  let hasEnded = false;
  signal?.addEventListener("abort", () => markStale(owner, null));
  while (!hasEnded) {
    await new Promise((resolve) => setTimeout(resolve, staleCauses.has(owner) ? 3000 : milliseconds));
    if (signal?.aborted) return;
    if (document.hidden) continue;
    try {
      hasEnded = await step();
      markStale(owner, null);
    } catch (error) {
      if (signal?.aborted) return;
      hasEnded = error.status < 500 && error.status !== 429;
      markStale(owner, hasEnded ? null : error.message);
      if (hasEnded) notify(error.message);
    }
  }
}

export const heading = (text) => h("h1", { tabindex: -1 }, text);
export const badge = (status) => h("span", { class: `badge ${status.replaceAll(" ", "-")}` }, status);
export const link = (page, id, text) => h("a", { href: `#/${page}/${encodeURIComponent(id)}` }, text);
export const note = (text) => text && h("small", {}, text);
export const problemText = (text) => h("p", { class: "problem" }, prose(text));
export const labelled = (text, control) => h("label", { class: "field" }, h("span", {}, text), control);
export const section = (title, ...children) => h("section", { class: "card" }, h("h2", {}, title), children);

export function facts(pairs) {
  const given = Object.entries(pairs).filter(([, value]) => value);
  return h(
    "dl",
    {},
    given.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );
}

/** `columns` maps each title to a function of a row. */
export function table(label, rows, columns) {
  const titles = Object.keys(columns).map((name) => h("th", { scope: "col", "data-name": name }, name));
  const cells = (row) =>
    Object.entries(columns).map(([name, cell]) => h("td", { "data-name": name }, h("div", {}, cell(row))));
  const lines = rows.map((row) => h("tr", {}, cells(row)));
  const parts = [h("thead", {}, h("tr", {}, titles)), h("tbody", {}, lines)];
  return h("table", { class: "listing", "aria-label": label }, parts);
}
