// A named model's page: its versions against the targets, with what a device would get.

import { aliasSection } from "./aliases.js";
import { get, request, submit } from "./api.js";
import { action, badge, fill, h, heading, labelled, link, note, poll, prose, refresh } from "./dom.js";
import { count, percentage, some, variant } from "./format.js";
import { statusOf } from "./job_card.js";
import { arrange, hasRows, holdHeights, watchPointer } from "./rows.js";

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
    if (numbers.some((each) => each >= 2 ** 31)) throw new Error(`${entry.trim()} is too large a size.`);
    if (numbers.length > 1) found.shapes[name] = numbers;
    else found.dims[name] = numbers[0];
  }
  return found;
}

async function versionsOf(name) {
  const rows = [];
  for (let page; !page || page.length === MAX_LISTED; rows.push(...page)) {
    const after = rows.length && reference(rows.at(-1));
    page = (await get("/v1/models", { name, sort: "number", limit: MAX_LISTED, after })).models;
  }
  return rows.reverse();
}

/** Resolves to the server's cells of these versions, by version and target. It adds to the set of `targets`. */
async function cellsOf(versions, targets, shapes) {
  const cells = {};
  const known = targets.size;
  for (let at = 0; at < versions.length; at += SHOWN_AT_FIRST) {
    const models = versions.slice(at, at + SHOWN_AT_FIRST).map(reference);
    const grid = await (await request("POST", "/v1/grid", { models, targets: [...targets], ...shapes })).json();
    for (const target of grid.targets) targets.add(target);
    Object.assign(cells, grid.cells);
  }
  // A later part may have named a target that the earlier ones were not asked for.
  return targets.size > known && versions.length > SHOWN_AT_FIRST ? cellsOf(versions, targets, shapes) : cells;
}

const canBeBuilt = ({ state }) => state === "not_built" || state === "failed";
const isReleased = ({ aliases, rollouts }) => aliases.length > 0 || Object.keys(rollouts).length > 0;

function standing(cell, model) {
  const { state, kind, key, verified, emulated, compute_share: share, failed, job, phase, code, detail } = cell;
  const cause = detail && h("details", {}, h("summary", {}, code), prose(detail));
  if (state === "building")
    return link("jobs", job, badge(statusOf({ phase, status: phase === "queued" ? phase : "running" })));
  if (state === "failed" && code === "cancelled") return link("jobs", job, badge(code));
  if (state === "failed") {
    return [
      link("jobs", job, badge(state)),
      code === "dynamic_shape" ? note("It needs fixed shapes. Type them in above.") : cause,
    ];
  }
  if (state === "refused") return [badge(state), cause];
  if (state !== "built") return [];
  return [
    // Several versions can share a result, which goes by the name of the first.
    h(
      "a",
      { href: `#/${kind}s/${key}?${new URLSearchParams({ of: model })}` },
      badge(failed.length ? "partly built" : (PROOFS[verified] ?? PROOFS.none)),
    ),
    note(failed.length > 0 && `${some(failed, 3)} failed`),
    note(emulated && "in an emulator"),
    note(share !== null && share < 1 && `${percentage(share)} compiled`),
    detail && [note("Devices are refused it."), cause],
  ];
}

export async function modelPage({ signal, may, id: name }) {
  const head = h("tr");
  const body = h("tbody");
  const table = h("table", { "aria-label": "Builds" }, h("thead", {}, head), body);
  const older = h("div", { class: "row" });
  const waiting = h("span", { class: "dim waiting" });
  const aliases = aliasSection(name, may, reload);
  const shapes = h("input", { class: "wide", placeholder: "each version's own, or batch=1, x=1x3x8" });
  const shapeFault = h("p", { class: "bad" });
  const targets = new Set();
  let shown = SHOWN_AT_FIRST;
  let latest = 0;
  let drawn = 0;
  let isAskedFor = false;

  const build = (model, target) => submit("/v1/resolve", { model, target, ...shapesIn(shapes.value) });

  async function buildTheRest() {
    const cells = await cellsOf(await versionsOf(name), targets, shapesIn(shapes.value));
    const all = Object.entries(cells).flatMap(([model, row]) =>
      Object.entries(row).map(([target, cell]) => ({ ...cell, model, target })),
    );
    const lacking = all.filter(canBeBuilt);
    const refusals = all.filter(({ state }) => state === "refused").map(({ model, detail }) => `${model}: ${detail}`);
    if (!all.length) throw new Error("Add a target first.");
    if (!lacking.length && !refusals.length) {
      const partly = all.filter(({ failed }) => failed.length).length;
      throw new Error(
        `Nothing is left to start.${partly ? ` ${count(partly, "folder")} could only be built in part.` : ""}`,
      );
    }
    const versions = count(new Set(lacking.map(({ model }) => model)).size, "version");
    if (lacking.length && !confirm(`Start ${count(lacking.length, "build")}, of ${versions}?`)) return;
    for (const { model, target } of lacking)
      await build(model, target).catch((error) => refusals.push(`${model}: ${error.message}`));
    await reload();
    if (refusals.length) throw new Error(`${count(refusals.length, "build")} cannot start. ${refusals[0]}`);
  }

  function typedShapes() {
    try {
      fill(shapeFault);
      return shapesIn(shapes.value);
    } catch (error) {
      fill(shapeFault, prose(error.message), " The cells are for each version's own shapes.");
      return {};
    }
  }

  function drawCell({ model, target, cell }) {
    const label = { "aria-label": `Build ${model} for ${target}` };
    const start = may("compile")
      ? action("Build", () => build(model, target).then(() => reload(true)), label)
      : cell.state === "not_built" && h("span", { class: "dim" }, "not built");
    return [standing(cell, model), canBeBuilt(cell) && h("div", {}, start)];
  }

  function drawVersion(version) {
    const rollouts = Object.entries(version.rollouts).map(([alias, percent]) => `${alias} for ${percent}%`);
    return [
      artifactsLink(version),
      note([...version.aliases, ...rollouts].join(", ")),
      note(variant(version.defaults)),
    ];
  }

  /** Each cell is drawn apart, so that a change in one leaves the others as the user has them. */
  function drawRow(line, version, cells) {
    const model = reference(version);
    if (!line.firstChild) line.append(h("th", { scope: "row" }));
    refresh(line.firstChild, version, drawVersion);
    Object.entries(cells).forEach(([target, cell], n) => {
      refresh(line.children[n + 1] ?? line.appendChild(h("td")), { model, target, cell }, drawCell);
    });
  }

  /** With `mayWait`, rows under the pointer change only in place. */
  async function reload(mayWait = false) {
    const own = ++latest;
    isAskedFor ||= !mayWait;
    const versions = await versionsOf(name);
    if (!versions.length) throw Object.assign(new Error(`There is no model named ${name}.`), { status: 404 });
    const listed = versions.filter((version, n) => n < shown || isReleased(version));
    // A version may just have been deleted, which the next look shows.
    const cells = await cellsOf(listed, targets, typedShapes()).catch((error) =>
      error.status === 404 ? null : Promise.reject(error),
    );
    if (!cells || own < drawn) return;
    drawn = own;
    const isWaiting = !isAskedFor && isPointedAt();
    isAskedFor = false;
    const old = new Map([...body.children].map((line) => [line.dataset.id, line]));
    const lines = listed.map((version) => old.get(reference(version)) ?? h("tr", { "data-id": reference(version) }));
    if (isWaiting) holdHeights(body);
    refresh(head, ["Version", ...targets], (titles) => titles.map((title) => h("th", { scope: "col" }, title)));
    listed.forEach((version, n) => drawRow(lines[n], version, cells[reference(version)]));
    waiting.textContent = isWaiting && !hasRows(body, lines) ? "Updates when the pointer leaves" : "";
    for (const line of old.values()) line.classList.toggle("gone", !lines.includes(line));
    if (!isWaiting) arrange(body, lines);
    refresh(
      older,
      versions.length - listed.length,
      (more) => more > 0 && action(`Show older versions (${more})`, () => ((shown *= 2), reload())),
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
    const add = () => choice.value && targets.add(choice.value) && reload();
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

  const isPointedAt = watchPointer(body);
  await reload();
  poll(signal, 2000, () => reload(true));
  return [
    h(
      "div",
      { class: "row title" },
      heading(name),
      waiting,
      h("a", { href: `#/fleet?${new URLSearchParams({ model: name })}` }, "Its machines"),
    ),
    may("compile") && (await controls()),
    shapeFault,
    h("div", { class: "card flush grid" }, table),
    older,
    aliases.element,
  ];
}
