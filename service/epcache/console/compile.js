// The first page: drop a model, choose, and watch it compile.

import { get, submit } from "./api.js";
import { Choices } from "./choices.js";
import { action, fill, h, heading, notify, problemText, prose, refresh } from "./dom.js";
import { chosen, dropped, LINKS, noFiles, unpacked } from "./dropped_files.js";
import { fileRow, fileRows } from "./file_list.js";
import { count, fileStem, some } from "./format.js";
import { cachedCard, jobCard } from "./job_card.js";
import { overview } from "./overview.js";
import { remedies } from "./remedies.js";
import { markOf } from "./results.js";
import { Selection } from "./selection.js";
import { Sending } from "./uploads.js";

const STORED = "epcache-compile";
const MAX_STORED_CARDS = 20;

// These outlive a visit to another page, and so an upload goes on meanwhile.
const selection = new Selection();
const files = h("ul", { class: "files", "aria-label": "Files" });
const links = h("small", { hidden: true }, "Is a file missing? ", prose(LINKS));
const calibrationText = h("span", { class: "dim" });
const calibration = [
  h("label", { class: "pick" }, picker({ multiple: true, accept: ".npz,.zip" }, calibrate), "Choose calibration data"),
  h("label", { class: "pick" }, picker({ webkitdirectory: true }, calibrate), "or its folder"),
  calibrationText,
];
const options = h("div");
const progress = h("div", { class: "row" });
const refusal = h("div", { class: "stack" });
const start = h("button", { class: "primary" }, "Compile");
const form = h(
  "form",
  { class: "stack", hidden: true, onsubmit, oninput: save },
  files,
  links,
  options,
  h("div", { class: "row" }, start, action("Start over", startOver)),
  progress,
  refusal,
);
const results = h("div", { class: "stack" });
let choices = null;
let restoring = null;
/** What outlives a reload too: the form's `subject` and `values`, and the `cards`. A browser gives no file back. */
const kept = { cards: [], ...JSON.parse(sessionStorage.getItem(STORED)) };

let taking = Promise.resolve();
const isBusy = () => start.ariaBusy === "true";
const isSending = () => progress.hasChildNodes();

// Closing or reloading the tab does end an upload, so the browser asks first.
addEventListener("beforeunload", (event) => isSending() && event.preventDefault());

function save() {
  kept.values = choices?.values();
  sessionStorage.setItem(STORED, JSON.stringify({ ...kept, cards: kept.cards.slice(-MAX_STORED_CARDS) }));
}

async function whileBusy(work) {
  start.ariaBusy = "true";
  notify("");
  fill(refusal);
  try {
    await work();
  } catch (error) {
    selection.changedPath = error.changedPath ?? selection.changedPath;
    notify(error.message);
  } finally {
    if (progress.contains(document.activeElement)) start.focus();
    fill(progress);
    start.ariaBusy = "false";
  }
}

/** The choices stay if it is the same model again, as after a new export. */
async function showChoices(subject) {
  const next = new Choices(subject, await get("/v1/targets"), calibration);
  if (kept.subject?.name === subject.name) await next.restore(kept.values);
  [choices, kept.subject] = [next, subject];
  fill(options, choices.element);
  save();
}

async function showSelection() {
  const { name, inputs, isBundle, isChat } = selection;
  if (name && JSON.stringify({ name, inputs, isBundle, isChat }) !== JSON.stringify(choices && kept.subject)) {
    form.hidden = true;
    await showChoices({ name, inputs, isBundle, isChat });
  }
  form.hidden = !name;
}

function listFiles() {
  async function remove(path) {
    if (isBusy()) throw new Error("The files are being sent. Wait for that, or stop it first.");
    const isModel = selection.models.has(path) || path.endsWith("genai_config.json");
    selection.remove(path);
    listFiles();
    if (isModel) await showSelection();
    if (isModel) document.querySelector("[type=file]").focus();
  }
  refresh(files, performance.now(), () => selection.name && fileRows(selection, remove));
  links.hidden = !selection.folder;
  const { size } = selection.calibration;
  calibrationText.textContent = size
    ? `${count(size, "file")} of real inputs`
    : "It needs real inputs, as .npz files or in a zip.";
}

async function startOver() {
  if (isBusy()) throw new Error("The files are being sent. Wait for that, or stop it first.");
  selection.clear();
  kept.subject = choices = null;
  save();
  listFiles();
  await showSelection();
  document.querySelector("[type=file]").focus();
}

function calibrate(given) {
  if (isSending()) return notify("An upload is under way. Wait for it, or stop it first.");
  const places = [...new Set(given.map(([path]) => path.split("/")[0]))];
  taking = taking.then(() =>
    whileBusy(async () => (selection.calibrateWith(await unpacked(given), places), listFiles())),
  );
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

/** What a card says of the files, and what its lines for Python need. */
function subjectOf({ name, isBundle, folder, needed, removed, calibrationPlaces }) {
  const loosePaths = isBundle && !folder ? [...needed.keys()] : null;
  const omit = isBundle && folder ? removed.map((path) => `./${path}`) : [];
  return { name, isFolder: isBundle, loosePaths, omit, calibration: calibrationPlaces };
}

async function order(sending, build, at) {
  const request = { ...build, ...selection.source(sending.digests, build) };
  const name = `${fileStem(selection.name.split("/").at(-1))}_ctx.onnx`;
  const reply = await sending.withUploads(() =>
    request.folder
      ? submit("/v1/bundles", request, selection.name)
      : submit("/v1/matrix", { builds: [{ ...request, name }] }),
  );
  const answer = !reply.id && (reply.results?.[0] ?? reply);
  const entry = { build, subject: subjectOf(selection), at };
  Object.assign(entry, answer ? { mark: markOf(answer) } : { url: reply.url, bundle: reply.key ?? null });
  kept.cards.push(entry);
  save();
  return answer ? cachedCard(answer, entry) : follow(reply, entry);
}

function onsubmit(event) {
  event.preventDefault();
  if (isBusy()) return;
  const { name, missing, needed, samples, obstacles } = selection;
  if (!name) return notify(`Choose ${kept.subject.name} again. A browser forgets its files when the page is reloaded.`);
  if (obstacles.size) return notify(`${[...obstacles.values()][0]} Or remove it from the list.`);
  if (missing.length) return notify(`The model needs ${count(missing.length, "more file")}. Add ${some(missing, 2)}.`);
  const wanted = choices.read();
  if (!wanted.length) return notify("No worker is running, so there is no target. Start one, and reload the page.");
  const inputs = wanted[0].quantize ? selection.calibration : [];
  if (inputs.size === 0) return notify("Quantising needs real inputs. Choose calibration data.");
  return whileBusy(async () => {
    const at = Date.now();
    const sending = new Sending([...needed, ...samples, ...inputs]);
    const cards = h("div", { class: "stack", tabindex: -1 });
    fill(progress, sending.element);
    await sending.hash();
    results.prepend(cards);
    try {
      for (const choice of wanted) cards.append(await order(sending, choice, at));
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
  async function cardOf(entry) {
    if (entry.mark) return cachedCard(entry.mark, entry);
    const job = await get(entry.url).catch((error) => error.mayPass && Promise.reject(error));
    return job && follow(job, entry);
  }
  fill(results, await Promise.all(kept.cards.toSorted((one, other) => other.at - one.at).map(cardOf)));
}

function picker(attributes, use = take) {
  function onchange({ target }) {
    if (target.webkitdirectory && !target.files.length) notify(noFiles().message);
    else use(chosen(target));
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
