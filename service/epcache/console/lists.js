// The lists.

import { get, request } from "./api.js";
import { artifactActions, standing, titleOf } from "./artifact.js";
import { bundleActions, bundleStanding } from "./bundle.js";
import { action, badge, h, heading, link, note, prose } from "./dom.js";
import { count, moment, short, size, some, variant } from "./format.js";
import { cancel, elapsed, isActive, retry, showRetried, targetsOf } from "./job_card.js";
import { listing } from "./listing.js";
import { artifactsLink, deleteVersion, reference } from "./model.js";

const actions = (allowed, cell) =>
  allowed ? { Actions: (...given) => h("div", { class: "row" }, cell(...given)) } : {};
const modelLink = (named, label) => link("models", named.slice(0, named.lastIndexOf(":")), label);

export function artifactsPage(view) {
  const model = view.query.get("model");
  return listing(view, {
    title: "Artifacts",
    above:
      model && h("p", {}, "Only those of ", modelLink(model, model), ". ", h("a", { href: "#/artifacts" }, "Show all")),
    load: async (search, cursor, limit) =>
      (await get("/v1/artifacts", { search, cursor, limit, model, sort: "used" })).artifacts,
    idOf: (row) => row.key,
    cursorOf: (row) => row.cursor,
    empty: model ? "Nothing has been compiled for this version yet." : "Nothing has been compiled yet.",
    columns: {
      Name: (row) => [
        link("artifacts", row.key, titleOf(row)),
        " ",
        standing(row),
        row.pinned && badge("pinned"),
        note(row.title && short(row.key)),
      ],
      Target: (row) => [row.target, note(variant(row.spec))],
      Size: (row) => size(row.size),
      "Last used": (row) => moment(row.used_at),
      ...actions(view.may("admin"), (row, reload) => artifactActions(row, reload, reload)),
    },
  });
}

export const bundlesPage = (view) =>
  listing(view, {
    title: "Bundles",
    load: async (search, cursor, limit) => (await get("/v1/bundles", { search, cursor, limit, sort: "used" })).bundles,
    idOf: (row) => row.key,
    cursorOf: (row) => row.cursor,
    empty: "There is no bundle yet. A folder of models, a chat model or a model with buckets makes one.",
    columns: {
      Name: (row) => [link("bundles", row.key, row.title), " ", bundleStanding(row), note(short(row.key))],
      Target: (row) => row.target,
      Compiled: (row) => [
        count(row.artifacts.length, "graph"),
        note(row.failed.length > 0 && `not ${some(row.failed, 2)}`),
      ],
      "Last used": (row) => moment(row.used_at),
      ...actions(view.may("admin"), (row, reload) => bundleActions(row, reload, reload)),
    },
  });

export const jobsPage = (view) =>
  listing(view, {
    title: "Jobs",
    load: async (search, before, limit) => (await get("/v1/jobs", { search, before, limit })).jobs,
    idOf: (row) => row.id,
    empty: "No job has run in the last 30 days.",
    columns: {
      Name: (row) => [link("jobs", row.id, row.title ?? short(row.id)), note(variant(row.order.builds[0]))],
      Targets: targetsOf,
      // The second line is always there, so that a row keeps its height.
      Status: (row) => [badge(row.status), note(row.phase ?? (row.status === "failed" ? row.problem.code : "\xa0"))],
      Submitted: (row) => moment(row.created_at),
      Took: (row) => !isActive(row) && elapsed(row),
      ...actions(view.may("compile"), (row, reload) => [
        isActive(row) && action("Cancel", () => cancel(row).then(reload)),
        row.retryable && action("Retry", () => retry(row).then(showRetried), { class: "apart" }),
        row.no_retry && note("No retry: its files are gone."),
      ]),
    },
  });

export const modelsPage = (view) =>
  listing(view, {
    title: "Models",
    load: async (search, after, limit) => (await get("/v1/models", { search, after, limit, sort: "number" })).models,
    idOf: reference,
    empty: "No model has a name yet. `epcache model push` gives one, and so do a registry's hooks.",
    columns: {
      Version: (row) => [artifactsLink(row), note(variant(row.defaults))],
      Model: (row) => link("models", row.name, "All builds"),
      Aliases: (row) => row.aliases.join(", "),
      Source: (row) => [
        size(row.files.reduce((sum, file) => sum + file.size, 0)),
        note(count(row.files.length, "file")),
      ],
      Added: (row) => moment(row.created_at),
      ...actions(view.may("admin"), deleteVersion),
    },
  });

function targetsByToolchain({ targets }) {
  return Object.entries(targets).map(([name, built]) =>
    h("div", {}, name !== "default" && `${name}: `, built.join(", ")),
  );
}

async function loadWorkers(search, after, limit) {
  const words = search.toLowerCase().split(/\s+/);
  const matches = (row) =>
    words.every((word) =>
      [row.id, row.kind, row.host, row.devices, Object.entries(row.targets)].join().toLowerCase().includes(word),
    );
  const found = (await get("/v1/workers")).workers.filter(matches);
  return found.slice(found.findIndex(({ id }) => id === after) + 1).slice(0, limit);
}

export function workersPage(view) {
  if (!view.may("admin"))
    return [heading("Workers"), h("p", {}, "Only a token with the scope admin may list the workers.")];
  return listing(view, {
    title: "Workers",
    load: loadWorkers,
    idOf: (row) => row.id,
    empty: "No worker is running. Start one with `epcache worker`.",
    columns: {
      Host: (row) => [
        row.host,
        " ",
        row.kind === "agent" && badge("agent"),
        row.draining && badge("draining"),
        note(row.kind === "agent" ? `${row.id}, ${row.platform}, token ${row.token}` : row.id),
        row.devices.map((device) => h("div", {}, device)),
      ],
      Jobs: (row) => `${row.running} of ${row.jobs}`,
      Memory: (row) => size(row.memory),
      Targets: targetsByToolchain,
    },
  });
}

export const deliveriesPage = (view) =>
  listing(view, {
    title: "Deliveries",
    load: async (search, before, limit) => (await get("/v1/deliveries", { search, before, limit })).deliveries,
    idOf: (row) => row.id,
    empty: "No hook has sent or received anything in the last 30 days.",
    columns: {
      Subject: (row) => [row.subject, note(row.model && modelLink(row.model, row.model))],
      Hook: (row) => `${row.direction === "in" ? "from" : "to"} ${row.hook}`,
      Status: (row) => [
        badge(row.status),
        note(prose(row.problem ? `${row.problem.detail} (${row.problem.code})` : (row.reason ?? ""))),
      ],
      At: (row) => moment(row.created_at),
      Job: (row) => row.job && link("jobs", row.job, short(row.job)),
      ...actions(
        view.may("compile"),
        (row, reload) =>
          row.status === "failed" &&
          action("Retry", () => request("POST", `/v1/deliveries/${row.id}/retry`).then(reload)),
      ),
    },
  });
