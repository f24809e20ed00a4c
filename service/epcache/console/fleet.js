// What the machines run, who has fallen back, who has no artifact, and how the rollouts stand.

import { get, request } from "./api.js";
import { action, badge, h, heading, link, note, poll, prose, refresh, section } from "./dom.js";
import { count, duration } from "./format.js";

const ORIGINS = {
  cache: "artifact, from its cache",
  server: "artifact, from the server",
  source: "source, on the provider",
  cpu: "source, on the CPU",
  none: "nothing",
};

const modelLink = (reference) => link("models", reference.split(":")[0], reference);

function kind({ hardware, platform, onnxruntime, plugins, options }) {
  const software = Object.entries(plugins).map((each) => each.join(" ").replace("ExecutionProvider", ""));
  const asked = Object.entries(options).map(([name, value]) => `${name} ${JSON.stringify(value)}`);
  const details = [platform, onnxruntime && `onnxruntime ${onnxruntime}`, ...software, ...asked];
  return [hardware, note(details.filter(Boolean).join(", "))];
}

function table(label, rows, columns) {
  const titles = Object.keys(columns).map((name) => h("th", { scope: "col", "data-name": name }, name));
  const cells = (row) =>
    Object.entries(columns).map(([name, cell]) => h("td", { "data-name": name }, h("div", {}, cell(row))));
  const lines = rows.map((row) => h("tr", {}, cells(row)));
  return h("table", { class: "listing", "aria-label": label }, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, lines));
}

export async function fleetPage({ signal, may }) {
  const content = h("div", { class: "stack" });
  const reload = async () => refresh(content, await get("/v1/fleet"), draw);
  const build = (version) => request("POST", `/v1/fleet/builds/${encodeURIComponent(version)}`).then(reload);

  const rolloutColumns = {
    Alias: (row) => modelLink(row.alias),
    Moves: (row) => `${row.percent}% from ${row.previous} to ${row.version}`,
    Failures: (row) => `${row.failures} of ${count(row.machines, "machine")}`,
  };
  const gapColumns = {
    Version: (row) => modelLink(row.version),
    Machines: (row) => row.machines.toLocaleString("en"),
    Kind: kind,
    State: (row) =>
      row.detail
        ? prose(row.detail)
        : ["not built ", may("compile") && action("Build", () => build(row.version), { "aria-label": `Build ${row.version}` })],
  };
  const machineColumns = {
    "Asks for": (row) => modelLink(row.model),
    Machines: (row) => row.machines.toLocaleString("en"),
    Runs: (row) => [row.version, note([ORIGINS[row.origin] ?? row.origin, row.target].filter(Boolean).join(", "))],
    Problem: (row) => row.problem && [badge(row.problem), note(row.failed_version && `in ${row.failed_version}`)],
    "Self-tests passed": (row) => row.self_tests_passed.toLocaleString("en"),
    Load: (row) => row.load_seconds !== null && duration(row.load_seconds),
    Kind: kind,
  };

  function draw({ machines, rows, gaps, rollouts }) {
    const part = (title, found, columns) => found.length > 0 && section(title, table(title, found, columns));
    return [
      h("p", { class: "dim" }, machines ? `${count(machines, "machine")}, by their own reports.` : "No machine has reported."),
      part("Rollouts", rollouts, rolloutColumns),
      part("Without an artifact", gaps, gapColumns),
      part("Machines", rows, machineColumns),
    ];
  }

  await reload();
  poll(signal, 10000, reload);
  return [heading("Fleet"), content];
}
