// A model's aliases, and the controls that make, move, roll out and delete them.

import { get, request } from "./api.js";
import { action, fill, h, labelled, notify, refresh, section } from "./dom.js";
import { moment } from "./format.js";
import { actor } from "./proof.js";

const path = (route, name, alias) => `/v1/${route}/${encodeURIComponent(`${name}:${alias}`)}`;

function moveText({ version, previous, percent, forced, by, reason, moved_at: at }) {
  const share = percent < 100 ? ` for ${percent}%` : "";
  const what = version === null ? "deleted it" : `moved it${previous ? ` from ${previous}` : ""} to ${version}${share}`;
  return `${moment(at)}: ${by ? actor(by) : "the server"} ${what}${forced ? ", by force" : ""}. ${reason ?? ""}`;
}

/** It is read each time that it is opened. */
function historyOf(name, alias) {
  const moves = h("ul", { "aria-label": `History of ${alias}` });
  const show = (found) =>
    fill(
      moves,
      found.moves.length ? found.moves.map((each) => h("li", {}, moveText(each))) : h("li", {}, "Nobody has moved it."),
    );
  const ontoggle = ({ target }) =>
    target.open && get(path("aliases", name, alias)).then(show, (error) => notify(error.message));
  return h("details", { ontoggle }, h("summary", {}, "History"), moves);
}

/** Gives a list of versions these options, and keeps the user's choice. */
function offer(select, versions, first) {
  const chosen = select.value || first;
  if ([...select.options].map(({ value }) => value).join() === versions.join()) return;
  fill(
    select,
    versions.map((version) => h("option", { value: version, selected: version === chosen }, version)),
  );
}

/** `update(versions)` draws them. `reload` is awaited after a change. */
export function aliasSection(name, may, reload) {
  const list = h("div", { class: "stack" });

  async function point(alias, version, percent = 100) {
    const move = (force) => request("PUT", path("aliases", name, alias), { version, force, percent });
    await move(false).catch((error) => {
      if (error.code === "not_built" && confirm(`${error.message}\n\nForce it?`)) return move(true);
      throw error;
    });
    await reload();
  }

  async function remove(alias) {
    if (!confirm(`Delete ${name}:${alias}? Machines can then no longer ask for it.`)) return;
    await request("DELETE", path("models", name, alias));
    await reload();
  }

  async function followNewest() {
    // The server refuses if `latest` does so already.
    await request("DELETE", path("models", name, "latest")).catch(
      (error) => error.status === 400 || Promise.reject(error),
    );
    await reload();
  }

  /** Its controls are made once, so that what the user has chosen in them stays. */
  function rowOf(alias) {
    const state = h("span");
    const choice = h("select", { "aria-label": `Version of ${alias}` });
    const percent = h("input", {
      type: "number",
      class: "percent",
      min: 0,
      max: 100,
      placeholder: 100,
      "aria-label": `Share of ${alias}`,
    });
    const move = () => percent.reportValidity() && point(alias, choice.value, Number(percent.value || 100));
    const deleting = { class: "danger", "aria-label": `Delete ${alias}` };
    // `latest` is always there, and no device is on it.
    const controls = [
      choice,
      alias !== "latest" && h("span", {}, "for ", percent, " %"),
      action("Move", move, { "aria-label": `Move ${alias}` }),
      may("admin") &&
        (alias === "latest"
          ? action("Follow the newest", followNewest)
          : action("Delete", () => remove(alias), deleting)),
    ];
    const line = h("div", { class: "row" }, h("code", {}, alias), state, may("compile") && controls);
    return { element: h("div", {}, line, historyOf(name, alias)), state, choice };
  }

  const field = h("input", { required: true, placeholder: "prod" });
  const target = h("select", { "aria-label": "Version of the new alias" });
  async function add(alias, version) {
    const now = await get(path("models", name, alias)).catch((error) => (error.mayPass ? Promise.reject(error) : null));
    const moves = now?.aliases.includes(alias);
    if (moves && !confirm(`${alias} is already there, at version ${now.version}. Move all its machines to ${version}?`))
      return;
    await point(alias, version);
    field.value = "";
  }
  function onsubmit(event) {
    event.preventDefault();
    notify("");
    add(field.value.trim(), target.value).catch((error) => notify(error.message));
  }
  const form = h("form", { class: "row ends", onsubmit }, labelled("New alias", field), target, h("button", {}, "Add"));

  const rows = new Map();
  function update(versions) {
    const numbers = versions.map(({ version }) => version);
    const pointers = versions.flatMap(({ version, aliases }) => aliases.map((alias) => [alias, version])).sort();
    for (const [alias, now] of pointers) {
      if (!rows.has(alias)) rows.set(alias, rowOf(alias));
      const next = versions.find(({ rollouts }) => Object.hasOwn(rollouts, alias));
      rows.get(alias).state.textContent =
        `is version ${now}${next ? `, and ${next.version} for ${next.rollouts[alias]}%` : ""}`;
      offer(rows.get(alias).choice, numbers, next?.version ?? now);
    }
    refresh(
      list,
      pointers.map(([alias]) => alias),
      (aliases) => aliases.map((alias) => rows.get(alias).element),
    );
    offer(target, numbers);
  }
  return { element: section("Aliases", h("div", { class: "stack" }, list, may("compile") && form)), update };
}
