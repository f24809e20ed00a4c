// The first page: drop a model, choose, and watch it compile.

import { get, submit, upload } from "./api.js";
import { choices } from "./choices.js";
import { fill, h, heading, notify } from "./dom.js";
import { size } from "./format.js";
import { jobCard, resultCard } from "./job_card.js";
import { overview } from "./overview.js";
import { Selection } from "./selection.js";

// These outlive a visit to another page, and so an upload goes on meanwhile.
const selection = new Selection();
const digests = new WeakMap();
const files = h("ul", { class: "files", "aria-label": "Files" });
const options = h("div", { class: "stack" });
const progress = h("div", { class: "row" });
const start = h("button", { class: "primary" }, "Compile");
const form = h(
  "form",
  { class: "stack", hidden: true, onsubmit },
  files,
  options,
  h("div", { class: "row" }, start),
  progress,
);
const results = h("div", { class: "stack" });
let chosen = null;

// Closing or reloading the tab does end it, so the browser asks first.
addEventListener("beforeunload", (event) => start.disabled && event.preventDefault());

async function take(dropped) {
  if (!dropped.length) return;
  if (start.disabled) return notify("An upload is under way. Wait for it, or stop it first.");
  notify("");
  const before = selection.file;
  try {
    const offer = await get("/v1/targets");
    await selection.add(dropped);
    if (selection.file !== before) fill(options, (chosen = choices(selection.model, offer)).element);
  } catch (error) {
    return notify(error.message);
  }
  const row = (name, note, kind = "dim") => h("li", {}, h("code", {}, name), h("span", { class: kind }, note));
  fill(
    files,
    row(selection.file.name, size(selection.file.size)),
    selection.weights.map(([path, file]) => (file ? row(path, size(file.size)) : row(path, "missing: add it", "bad"))),
    selection.samples.map(([name]) => row(name, "sample inputs")),
    selection.unused.map(({ name }) => row(name, "not needed, and not sent")),
  );
  form.hidden = false;
}

async function send(needed) {
  const unsent = needed.filter((file) => !digests.has(file));
  const total = unsent.reduce((sum, file) => sum + file.size, 0);
  const bar = h("progress", { max: total || 1, value: 0, "aria-label": "Upload" });
  const figure = h("span", { class: "dim" });
  const stopping = new AbortController();
  fill(progress, bar, figure, h("button", { type: "button", onclick: () => stopping.abort() }, "Stop"));
  let done = 0;
  for (const file of unsent) {
    const show = (sent) => fill(figure, `Uploaded ${size((bar.value = done + sent))} of ${size(total)}`);
    digests.set(file, await upload(file, show, stopping.signal));
    done += file.size;
  }
  fill(progress);
}

async function order(choice) {
  const { file, weights, samples, needed } = selection;
  const byPath = (pairs) => Object.fromEntries(pairs.map(([path, each]) => [path, digests.get(each)]));
  const name = `${[...file.name.slice(0, -5).replace(/[\\<>:"|?*\p{Cc}]/gu, "_")].slice(0, 56).join("")}_ctx.onnx`;
  for (let again = false; ; again = true) {
    await send(needed);
    const build = { ...choice, name, model: digests.get(file), files: byPath(weights), samples: byPath(samples) };
    try {
      const reply = await submit({ builds: [build] });
      return reply.id ? jobCard(reply, { source: file.name }) : resultCard(reply.results[0], build, file.name);
    } catch (error) {
      if (again || error.code !== "missing_uploads") throw error;
      for (const each of needed) digests.delete(each);
    }
  }
}

async function onsubmit(event) {
  event.preventDefault();
  const missing = selection.weights.filter(([, file]) => !file).map(([path]) => path);
  const wanted = chosen.read();
  if (missing.length) return notify(`The model needs its weight files. Add ${missing.join(", ")}.`);
  if (!wanted.length) return notify("Choose at least one target.");
  notify("");
  start.disabled = true;
  const cards = h("div", { class: "stack", tabindex: -1 });
  results.prepend(cards);
  try {
    for (const choice of wanted) cards.append(await order(choice));
    cards.focus();
  } catch (error) {
    notify(error.message);
  } finally {
    fill(progress);
    start.disabled = false;
  }
}

function onchange({ target: picker }) {
  take([...picker.files]);
  picker.value = "";
}

export async function compilePage({ signal, may }) {
  const zone = h(
    "label",
    { class: "drop" },
    h("input", { type: "file", multiple: true, onchange }),
    h("strong", {}, "Drop an ONNX model here, or choose it"),
    h("span", { class: "dim" }, "with its weight files, and an .npz of sample inputs if you have one"),
  );
  const onDrag = (event) => {
    event.preventDefault(); // or the browser would leave for the file
    zone.classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") take([...event.dataTransfer.files]);
  };
  if (may("compile")) for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag, { signal });
  const body = may("compile")
    ? [zone, form]
    : h("p", {}, "This token may only read. Compiling needs the scope compile.");
  return [heading("Compile a model"), await overview(signal), h("section", { class: "card stack" }, body), results];
}
