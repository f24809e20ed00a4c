// A named model's page: its versions against the targets, with what is built and proven.

import { aliasSection } from "./aliases.js";
import { get, request, submit } from "./api.js";
import { action, badge, h, heading, labelled, link, note, poll, refresh } from "./dom.js";
import { count, variant } from "./format.js";
import { isActive, statusOf } from "./job_card.js";

const SHOWN_AT_FIRST = 20;
const MAX_LISTED = 1000;
const PROOFS = { outputs: "proven", load: "loads", none: "unproven" };

export const reference = ({ name, version }) => `${name}:${version}`;
export const artifactsLink = (row) =>
  h("a", { href: `#/artifacts?${new URLSearchParams({ model: reference(row) })}` }, reference(row));

/** A version that an alias points to cannot go. */
export function deleteVersion(row, reload) {
  async function remove() {
    if (!confirm(`Delete ${reference(row)}? Machines can then no longer ask for it.`)) return;
    await request("DELETE", `/v1/models/${encodeURIComponent(reference(row))}`);
    await reload();
  }
  return row.aliases.some((alias) => alias !== "latest")
    ? link("models", row.name, "Move its aliases")
    : action("Delete", remove, { class: "danger" });
}

/** Reads `batch=1, x=1x3x8`. */
function shapesIn(text) {
  const found = { dims: {}, shapes: {} };
  for (const entry of text.split(",").filter((each) => each.trim())) {
    const [, name, sizes] = entry.match(/^\s*(.+?)\s*=\s*(\d+(\s*[xX×]\s*\d+)*)\s*$/) ?? [];
    if (!name)
      throw new Error(`${entry.trim()} is no shape. Write \`batch=1\` for a dimension, or \`x=1x3x8\` for an input.`);
    const numbers = sizes.match(/\d+/g).map(Number);
    if (numbers.length > 1) found.shapes[name] = numbers;
    else found.dims[name] = numbers[0];
  }
  return found;
}

const shapeEntries = ({ dims = {}, shapes = {} }) => [...Object.entries(dims), ...Object.entries(shapes)].map(String);

async function everyPage(path, kind, query, cursorOf) {
  const rows = [];
  for (let page; !page || page.length === MAX_LISTED; rows.push(...page)) {
    page = (await get(path, { ...query, limit: MAX_LISTED, after: rows.length && cursorOf(rows.at(-1)) }))[kind];
  }
  return rows;
}

function built(artifact) {
  const standing = artifact.disproved
    ? "disproved"
    : artifact.predates_checks
      ? "predates checks"
      : PROOFS[artifact.verified];
  const proof = [badge(standing), artifact.on_device && [" ", badge("on a device")]];
  return h(
    "div",
    { class: "build" },
    link("artifacts", artifact.key, variant(artifact.spec) || "as exported"),
    " ",
    proof,
  );
}

function attempt(job) {
  const advice = job.problem?.code === "dynamic_shape" && "It needs fixed shapes. Type them in above.";
  return h("div", { class: "build" }, link("jobs", job.id, badge(statusOf(job))), note(advice || job.problem?.code));
}

export async function modelPage({ signal, may, id: name }) {
  const table = h("table", { "aria-label": "Builds" });
  const older = h("div", { class: "row" });
  const aliases = aliasSection(name, may, reload);
  const shapes = h("input", { class: "wide", placeholder: "each version's own, or batch=1, x=1x3x8" });
  const added = new Set();
  /** The job that this page started for a cell, which may be another version's with the same files. */
  const started = new Map();
  let shown = SHOWN_AT_FIRST;
  let latest = 0;
  let drawn = 0;
  let grid;

  async function build({ model, target }) {
    const reply = await submit("/v1/resolve", { model, target, ...shapesIn(shapes.value) });
    if (reply.id) started.set(`${model} ${target}`, reply);
    else started.delete(`${model} ${target}`);
  }

  async function buildTheRest() {
    await reload(); // the shapes may have just been typed
    const lacking = grid.rows.flatMap(({ cells }) => cells).filter(({ isLacking }) => isLacking);
    if (!lacking.length)
      throw new Error(grid.targets.length ? "Every cell is built or under way." : "Add a target first.");
    if (!confirm(`Start ${count(lacking.length, "build")}?`)) return;
    const refusals = [];
    for (const cell of lacking) await build(cell).catch((error) => refusals.push(`${cell.model}: ${error.message}`));
    await reload();
    if (refusals.length) throw new Error(`${refusals.length} of ${lacking.length} were refused. ${refusals[0]}`);
  }

  async function load() {
    const versions = (await everyPage("/v1/models", "models", { name, sort: "number" }, reference)).reverse();
    const models = versions.slice(0, shown).map(reference);
    const artifacts = [];
    for (let at = 0; at < models.length; at += SHOWN_AT_FIRST) {
      const model = models.slice(at, at + SHOWN_AT_FIRST);
      artifacts.push(...(await everyPage("/v1/artifacts", "artifacts", { model }, ({ key }) => key)));
    }
    for (const [cell, job] of started) if (isActive(job)) started.set(cell, await get(job.url));
    const search = `${name}:`.slice(-200);
    const { jobs } = await get("/v1/jobs", { search, limit: 200 });
    const hasFolders = versions.some(({ bundle }) => bundle);
    const bundles = hasFolders ? await everyPage("/v1/bundles", "bundles", { search }, ({ key }) => key) : [];
    return { versions, artifacts, bundles, jobs: jobs.filter(({ title }) => models.includes(title)) };
  }

  /** The sizes that Build would ask for. */
  function wantedShapes({ defaults }) {
    try {
      return shapeEntries(shapes.value.trim() ? shapesIn(shapes.value) : defaults);
    } catch {
      return shapeEntries(defaults); // Build says what is wrong with the text
    }
  }

  function cellOf(version, target, { artifacts, bundles, jobs }) {
    const model = reference(version);
    const own = artifacts.filter((each) => each.target === target && each.models.includes(model));
    const isFor = (job) => job.title === model && job.order.builds.some((each) => each.target === target);
    const job = started.get(`${model} ${target}`) ?? jobs.find(isFor);
    const sound = own.filter((each) => !each.disproved && !each.predates_checks);
    const wanted = wantedShapes(version);
    const isWhole = (bundle) =>
      bundle.title === model && bundle.artifacts.every((key) => sound.some((each) => each.key === key));
    const isBuilt = version.bundle
      ? !shapes.value.trim() && bundles.some(isWhole)
      : sound.some(({ spec }) => wanted.every((entry) => shapeEntries(spec).includes(entry)));
    const isUnderWay = Boolean(job) && isActive(job);
    const shownJob = (isUnderWay || (job?.problem && !isBuilt)) && job;
    return { model, target, own, job: shownJob, isLacking: !isBuilt && !isUnderWay };
  }

  function drawCell(cell) {
    const label = { "aria-label": `Build ${cell.model} for ${cell.target}` };
    const start = may("compile")
      ? action("Build", () => build(cell).then(reload), label)
      : h("span", { class: "dim" }, "not built");
    return h("td", {}, cell.own.map(built), cell.job && attempt(cell.job), cell.isLacking && start);
  }

  function draw({ targets, rows }) {
    const titles = ["Version", ...targets].map((title) => h("th", { scope: "col" }, title));
    const line = ({ version, cells }) =>
      h(
        "tr",
        {},
        h("th", { scope: "row" }, artifactsLink(version), note(version.aliases.join(", "))),
        cells.map(drawCell),
      );
    return [h("thead", {}, h("tr", {}, titles)), h("tbody", {}, rows.map(line))];
  }

  async function reload() {
    const own = ++latest;
    const found = await load();
    if (own < drawn) return;
    drawn = own;
    const { versions, artifacts, jobs } = found;
    if (!versions.length) throw Object.assign(new Error(`There is no model named ${name}.`), { status: 404 });
    const tried = [...artifacts, ...jobs.flatMap((job) => job.order.builds)].map(({ target }) => target);
    for (const target of tried.sort()) added.add(target); // so a column stays where it is
    const targets = [...added];
    const cellsOf = (version) => targets.map((target) => cellOf(version, target, found));
    grid = { targets, rows: versions.slice(0, shown).map((version) => ({ version, cells: cellsOf(version) })) };
    refresh(table, grid, draw);
    refresh(
      older,
      versions.length > shown,
      (more) => more && action("Show older versions", () => ((shown *= 2), reload())),
    );
    aliases.update(versions);
  }

  async function controls() {
    const offer = await get("/v1/targets").catch(() => ({ targets: [] })); // with no worker there is none
    const names = offer.targets.flatMap((each) =>
      Object.keys(each.stands_for).length ? Object.keys(each.stands_for) : each.name,
    );
    const choice = h(
      "select",
      {},
      names.map((each) => h("option", {}, each)),
    );
    const add = () => choice.value && added.add(choice.value) && reload();
    const rest = action("Build the rest", buildTheRest, { class: "primary" });
    return h(
      "div",
      { class: "row ends" },
      labelled("Target", choice),
      action("Add the target", add),
      labelled("Shapes", shapes),
      rest,
    );
  }

  await reload();
  poll(signal, 2000, reload);
  return [
    heading(name),
    may("compile") && (await controls()),
    h("div", { class: "card flush grid" }, table),
    older,
    aliases.element,
  ];
}
