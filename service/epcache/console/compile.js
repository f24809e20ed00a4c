// The first page: drop a model, choose, and watch it compile.

import { get, submit } from "./api.js";
import { Choices } from "./choices.js";
import { fill, h, heading, notify, problemText, refresh } from "./dom.js";
import { chosen, dropped, unpacked } from "./dropping.js";
import { fileRow, fileRows } from "./file_list.js";
import { count, some } from "./format.js";
import { jobCard, resultCard } from "./job_card.js";
import { overview } from "./overview.js";
import { remedies } from "./remedies.js";
import { Selection } from "./selection.js";
import { Sending } from "./sending.js";

const STORED = "epcache-compile";
const MAX_STORED_JOBS = 20;

// These outlive a visit to another page, and so an upload goes on meanwhile.
const selection = new Selection();
const files = h("ul", { class: "files", "aria-label": "Files" });
const options = h("div");
const progress = h("div", { class: "row" });
const refusal = h("div", { class: "stack" });
const start = h("button", { class: "primary" }, "Compile");
const form = h(
  "form",
  { class: "stack", hidden: true, onsubmit, oninput: save },
  files,
  options,
  h("div", { class: "row" }, start),
  progress,
  refusal,
);
const results = h("div", { class: "stack" });
let choices = null;
let restoring = null;
/** What outlives a reload too: the form's `subject` and `values`, and the `jobs`. A browser gives no file back. */
const kept = { jobs: [], ...JSON.parse(sessionStorage.getItem(STORED)) };

let taking = Promise.resolve();
const isBusy = () => start.ariaBusy === "true";
const isSending = () => progress.hasChildNodes();

// Closing or reloading the tab does end an upload, so the browser asks first.
addEventListener("beforeunload", (event) => isSending() && event.preventDefault());

function save() {
  kept.values = choices?.values();
  sessionStorage.setItem(STORED, JSON.stringify({ ...kept, jobs: kept.jobs.slice(-MAX_STORED_JOBS) }));
}

async function whileBusy(work) {
  start.ariaBusy = "true";
  notify("");
  fill(refusal);
  try {
    await work();
  } catch (error) {
    notify(error.message);
  } finally {
    if (progress.contains(document.activeElement)) start.focus();
    fill(progress);
    start.ariaBusy = "false";
  }
}

/** The choices stay if it is the same model again, as after a new export. */
async function showChoices(subject) {
  const next = new Choices(subject, await get("/v1/targets"));
  if (kept.subject?.name === subject.name) await next.restore(kept.values);
  [choices, kept.subject] = [next, subject];
  fill(options, choices.element);
  save();
}

async function showSelection() {
  const { name, inputs, isBundle } = selection;
  if (name && JSON.stringify({ name, inputs, isBundle }) !== JSON.stringify(choices && kept.subject)) {
    form.hidden = true;
    await showChoices({ name, inputs, isBundle });
  }
  form.hidden = !name;
}

function listFiles() {
  async function remove(path) {
    if (isBusy()) throw new Error("The files are being sent. Wait for that, or stop it first.");
    const isModel = selection.models.has(path);
    selection.remove(path);
    listFiles();
    if (isModel) await showSelection();
    if (isModel) document.querySelector("[type=file]").focus();
  }
  refresh(files, performance.now(), () => selection.name && fileRows(selection, remove));
}

async function select(given) {
  try {
    const found = await Promise.resolve(given)
      .then(unpacked)
      .catch((error) => {
        selection.clear(); // or Compile would build the model before it
        throw error;
      });
    if (found.files.size) await selection.add(found);
  } finally {
    listFiles();
    await showSelection();
  }
}

/** `given` resolves to pairs of a path and a file. */
function take(given) {
  if (isSending()) return notify("An upload is under way. Wait for it, or stop it first.");
  taking = taking.then(() => whileBusy(() => select(given)));
}

function follow(job, entry) {
  function onRetry({ url }) {
    entry.url = url;
    save();
  }
  return jobCard(job, {
    ...entry,
    onRetry,
    advise: (detail) => remedies(detail, () => (!form.hidden && choices) || null),
  });
}

async function order(sending, choice) {
  const { name: source, isBundle } = selection;
  const build = { ...choice, ...selection.source(sending.digests) };
  const stem = source
    .split("/")
    .at(-1)
    .slice(0, -5)
    .replace(/[\\<>:"|?*\p{Cc}]/gu, "_");
  const reply = await sending.withUploads(() =>
    isBundle
      ? submit("/v1/bundles", build)
      : submit("/v1/matrix", { builds: [{ ...build, name: `${[...stem].slice(0, 56).join("")}_ctx.onnx` }] }),
  );
  if (!reply.id) return resultCard(reply.results?.[0] ?? reply, choice, source);
  const entry = { url: reply.url, source, bundle: isBundle && { url: reply.bundle, choice } };
  kept.jobs.push(entry);
  save();
  return follow(reply, entry);
}

function onsubmit(event) {
  event.preventDefault();
  if (isBusy()) return;
  const { name, missing, needed, samples } = selection;
  if (!name) return notify(`Choose ${kept.subject.name} again. A browser forgets its files when the page is reloaded.`);
  if (missing.length) return notify(`The model needs ${count(missing.length, "more file")}. Add ${some(missing, 2)}.`);
  const wanted = choices.read();
  if (!wanted.length) return notify("No worker is running, so there is no target. Start one, and reload the page.");
  return whileBusy(async () => {
    const sending = new Sending([...needed, ...samples]);
    const cards = h("div", { class: "stack", tabindex: -1 });
    fill(progress, sending.element);
    await sending.hash();
    results.prepend(cards);
    try {
      for (const choice of wanted) cards.append(await order(sending, choice));
      cards.focus();
    } catch (error) {
      if (!error.code) throw error;
      fill(
        refusal,
        h("div", { role: "alert" }, problemText(error.message)),
        remedies(error.message, () => choices),
      );
    }
  });
}

async function restore() {
  if (kept.subject) {
    await showChoices(kept.subject);
    fill(files, fileRow(kept.subject.name, "choose it again to compile once more"));
    form.hidden = false;
  }
  const jobs = await Promise.all(
    kept.jobs.map(({ url }) => get(url).catch((error) => error.mayPass && Promise.reject(error))),
  );
  fill(results, jobs.map((job, n) => job && follow(job, kept.jobs[n])).reverse());
}

function picker(attributes) {
  function onchange({ target }) {
    take(chosen(target));
    target.value = "";
  }
  return h("input", { type: "file", onchange, ...attributes });
}

export async function compilePage({ signal, may }) {
  const zone = h(
    "label",
    { class: "drop" },
    picker({ multiple: true }),
    h("strong", {}, "Drop an ONNX model here, or choose it"),
    h("span", { class: "dim" }, "with its weight files, or as a folder or a zip. An .npz gives sample inputs."),
  );
  const folder = h("label", { class: "pick" }, picker({ webkitdirectory: true }), "Choose a folder");
  const onDrag = (event) => {
    event.preventDefault(); // or the browser would leave for the file
    zone.classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") take(dropped(event.dataTransfer));
  };
  let body = h("p", {}, "This token may only read. Compiling needs the scope compile.");
  if (may("compile")) {
    await (restoring ??= restore()).catch((error) => {
      restoring = null;
      throw error;
    });
    for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, onDrag, { signal });
    body = [zone, folder, form];
  }
  return [heading("Compile a model"), await overview(signal), h("section", { class: "card stack" }, body), results];
}
