// A model's aliases, and the controls that make, move and delete them.

import { request } from "./api.js";
import { action, h, labelled, notify, refresh, section } from "./dom.js";

const path = (route, name, alias) => `/v1/${route}/${encodeURIComponent(`${name}:${alias}`)}`;

/** `update(versions)` draws them. `reload` is awaited after a change. */
export function aliasSection(name, may, reload) {
  const list = h("div", { class: "stack" });

  async function point(alias, version) {
    const move = (force) => request("PUT", path("aliases", name, alias), { version, force });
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

  function versionList(versions, label, now) {
    const options = versions.map(({ version }) => h("option", { value: version, selected: version === now }, version));
    return h("select", { "aria-label": label }, options);
  }

  function row(alias, now, versions) {
    const next = versions.find(({ rollouts }) => Object.hasOwn(rollouts, alias));
    const state = `is version ${now}${next ? `, and ${next.version} for ${next.rollouts[alias]}%` : ""}`;
    if (!may("compile")) return h("div", { class: "row" }, h("code", {}, alias), state);
    const choice = versionList(versions, `Version of ${alias}`, now);
    const deleting = { class: "danger", "aria-label": `Delete ${alias}` };
    return h(
      "div",
      { class: "row" },
      h("code", {}, alias),
      state,
      choice,
      action("Move", () => point(alias, choice.value), { "aria-label": `Move ${alias}` }),
      // `latest` is always there.
      may("admin") &&
        (alias === "latest"
          ? action("Follow the newest", followNewest)
          : action("Delete", () => remove(alias), deleting)),
    );
  }

  const field = h("input", { required: true, placeholder: "prod" });
  const target = h("span");
  function onsubmit(event) {
    event.preventDefault();
    notify("");
    point(field.value.trim(), target.firstChild.value).then(
      () => (field.value = ""),
      (error) => notify(error.message),
    );
  }
  const form = h("form", { class: "row ends", onsubmit }, labelled("New alias", field), target, h("button", {}, "Add"));

  function update(given) {
    const versions = given.map(({ version, aliases, rollouts }) => ({ version, aliases, rollouts }));
    const pointers = versions.flatMap(({ version, aliases }) => aliases.map((alias) => [alias, version])).sort();
    refresh(list, versions, () => pointers.map(([alias, version]) => row(alias, version, versions)));
    refresh(
      target,
      versions.map(({ version }) => version),
      () => versionList(versions, "Version of the new alias"),
    );
  }
  return { element: section("Aliases", h("div", { class: "stack" }, list, may("compile") && form)), update };
}
