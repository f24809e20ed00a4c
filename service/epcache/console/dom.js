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
  const controls = () => [...element.querySelectorAll("a, button, summary")];
  const place = controls().indexOf(document.activeElement);
  fill(element, draw(data));
  if (place >= 0) (controls()[place] ?? controls().at(-1))?.focus({ preventScroll: true });
}

export function notify(text) {
  const notice = document.getElementById("notice");
  fill(notice, text && [h("span", {}, text), h("button", { onclick: () => notify("") }, "Dismiss")]);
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
  let failed = false;
  do {
    await new Promise((resolve) => setTimeout(resolve, failed ? 3000 : milliseconds));
    if (signal?.aborted) return;
    if (document.hidden) continue;
    try {
      const ended = await step();
      if (failed) notify("");
      failed = false;
      if (ended) return;
    } catch (error) {
      if (signal?.aborted) return;
      notify(error.message);
      if (error.status < 500 && error.status !== 429) return;
      failed = true;
    }
  } while (!signal?.aborted);
}

export const heading = (text) => h("h1", { tabindex: -1 }, text);
export const badge = (status) => h("span", { class: `badge ${status}` }, status);
export const link = (page, id, text) => h("a", { href: `#/${page}/${encodeURIComponent(id)}` }, text);
export const section = (title, ...children) => h("section", { class: "card" }, h("h2", {}, title), children);

export function facts(pairs) {
  const given = Object.entries(pairs).filter(([, value]) => value);
  return h(
    "dl",
    {},
    given.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );
}
