// What the machines run, who has fallen back, who has no artifact, and how the rollouts stand.

import { get, request } from "./api.js";
import { action, badge, h, heading, link, note, poll, prose, refresh, section, table } from "./dom.js";
import { count, duration, percentage } from "./format.js";
import { shareBars } from "./pictures.js";

const MAX_BARS = 8;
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

/** The machines by `nameOf` their row, the most first. A machine that runs two models counts for each. */
function picture(title, rows, nameOf, kindOf = () => "compiled") {
  const sum = (found) => found.reduce((machines, row) => machines + row.machines, 0);
  const groups = [...Map.groupBy(rows, nameOf)].sort(([, one], [, other]) => sum(other) - sum(one));
  const rest = groups.splice(MAX_BARS).flatMap(([, found]) => found);
  if (rest.length) groups.push(["others", rest]);
  const bar = ([name, found]) => ({
    name,
    text: sum(found).toLocaleString("en"),
    share: sum(found) / sum(rows),
    kind: kindOf(found),
  });
  return section(title, shareBars(title, groups.map(bar)));
}

const hasArtifact = ({ origin }) => origin === "cache" || origin === "server";
const outcomeOf = (row) =>
  `${hasArtifact(row) ? "an artifact" : (ORIGINS[row.origin] ?? row.origin)}${row.problem ? `: ${row.problem}` : ""}`;

const pictures = (rows) =>
  h(
    "div",
    { class: "triple" },
    picture("Versions", rows, ({ version, model }) => version ?? `${model}, version not known`),
    picture("Hardware", rows, ({ hardware }) => hardware),
    picture("Fallbacks", rows, outcomeOf, (found) =>
      found.every((row) => hasArtifact(row) && !row.problem) ? "compiled" : "cpu",
    ),
  );

export async function fleetPage({ signal, may, query }) {
  const model = query.get("model");
  const content = h("div", { class: "stack" });
  const reload = async () => refresh(content, await get("/v1/fleet", { model }), draw);
  const build = (version) => request("POST", `/v1/fleet/builds/${encodeURIComponent(version)}`).then(reload);

  const rolloutColumns = {
    Alias: (row) => modelLink(row.alias),
    Moves: (row) => `${row.percent}% from ${row.previous} to ${row.version}`,
    Failures: (row) => `${row.failures} of ${count(row.machines, "machine")}`,
    "Goes back": (row) =>
      `at over ${percentage(row.max_failures)} failures, from ${count(row.min_machines, "machine")}`,
  };
  const gapColumns = {
    Version: (row) => modelLink(row.version),
    Machines: (row) => row.machines.toLocaleString("en"),
    Kind: kind,
    State: (row) =>
      row.detail
        ? prose(row.detail)
        : [
            "not built ",
            may("compile") && action("Build", () => build(row.version), { "aria-label": `Build ${row.version}` }),
          ],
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
      h(
        "p",
        { class: "dim" },
        machines ? `${count(machines, "machine")}, by their own reports.` : "No machine has reported.",
      ),
      rows.length > 0 && pictures(rows),
      part("Rollouts", rollouts, rolloutColumns),
      part("Without an artifact", gaps, gapColumns),
      part("Machines", rows, machineColumns),
    ];
  }

  await reload();
  poll(signal, 10000, reload);
  const only = model && h("p", {}, "Only those of ", modelLink(model), ". ", h("a", { href: "#/fleet" }, "Show all"));
  return [heading("Fleet"), only, content];
}
