// Pictures of memory, time and shares. Each has its figures in words too.

import { h } from "./dom.js";
import { count, duration, sentence, size } from "./format.js";

const MIB = 1 << 20;
const share = (part, whole) => `${(100 * part) / (whole || 1)}%`;
export const figure = (caption, ...children) => h("figure", {}, children, h("figcaption", {}, caption));

/** A repair repeats steps. Each name gets one column, with all its time and the course of its highest run. */
function merged(phases) {
  const byName = new Map();
  for (const phase of phases) {
    const before = byName.get(phase.name);
    const highest = before?.peak_heap_bytes > phase.peak_heap_bytes ? before : phase;
    const totals = { seconds: phase.seconds + (before?.seconds ?? 0), runs: 1 + (before?.runs ?? 0) };
    byName.set(phase.name, { ...highest, ...totals });
  }
  return [...byName.values()].map((each) => (each.runs > 1 ? { ...each, name: `${each.name} ×${each.runs}` } : each));
}

export function memoryPicture({ report, files }) {
  const phases = merged(report.phases);
  // The other files are the graph, and the weights of the nodes on the CPU.
  const blob = files.filter(({ name }) => name.endsWith(".bin")).reduce((sum, file) => sum + file.size, 0);
  const peak = Math.max(...phases.map((phase) => phase.peak_heap_bytes));
  const top = 1.15 * Math.max(peak, blob, 1);

  function column({ name, seconds, peak_heap_bytes: highest, heap_mib: course }) {
    const heights = (course.length ? course.map((mib) => mib * MIB) : [highest]).map((bytes) => 1 - bytes / top);
    const points = ["0,1", ...heights.flatMap((y, n) => [`${n},${y}`, `${n + 1},${y}`]), `${heights.length},1`];
    const frame = { viewBox: `0 0 ${heights.length} 1`, preserveAspectRatio: "none", "aria-hidden": "true" };
    const label = h("div", {}, h("strong", {}, name), h("span", {}, duration(seconds)), h("span", {}, size(highest)));
    return h(
      "li",
      { style: { flexGrow: 1000 * seconds } },
      h("svg", frame, h("polygon", { points: points.join(" ") })),
      label,
    );
  }

  const line = h("div", { class: "level", style: { bottom: share(blob, top) } }, h("span", {}, `blob, ${size(blob)}`));
  const times = blob >= 32 * MIB ? `, ${(peak / blob).toFixed(1)} times the blob` : "";
  return figure(
    `The heap peaked at ${size(peak)}${times}. Each step is a process, and its figure includes Python and the vendor's libraries.`,
    h(
      "div",
      { class: "memory" },
      h("ol", { "aria-label": "Steps" }, phases.map(column)),
      h("div", { class: "plot" }, line),
    ),
  );
}

/** Two times, each with its name. A time is null if it was not measured. */
function timeBars(without, withArtifact) {
  const longest = Math.max(without[1], withArtifact[1] ?? 0);
  const bar = (kind, [name, seconds]) =>
    h(
      "li",
      {},
      h("span", {}, name),
      h("strong", {}, seconds === null ? "not measured" : duration(seconds)),
      h("div", { class: kind, style: { width: share(seconds ?? 0, longest) } }),
    );
  return h("ul", { class: "bars" }, bar("cpu", without), bar("compiled", withArtifact));
}

/** Each row has a `name`, a `text`, a `share` of the whole width, and maybe a `kind` that colours it. */
export function shareBars(label, rows) {
  const bar = ({ name, text, share: part, kind = "compiled" }) =>
    h(
      "li",
      {},
      h("span", {}, name),
      h("strong", {}, text),
      h("div", { class: kind, style: { width: share(part, 1) } }),
    );
  return h("ul", { class: "bars thin", "aria-label": label }, rows.map(bar));
}

export function startPicture({ report: { startup } }) {
  const { with_artifact_seconds: loaded, without_artifact_seconds: compiled } = startup;
  const gain = loaded && compiled / loaded >= 1.1 ? `It opens ${(compiled / loaded).toFixed(1)} times as fast. ` : "";
  return figure(
    `${gain}Measured once, on the machine that built it.`,
    timeBars(["Without: compile the source", compiled], ["With: open the artifact", loaded]),
  );
}

export function latencyPicture({ report: { latency, no_latency: reason } }) {
  if (!latency) return h("p", { class: "dim" }, `Not measured: ${sentence(reason ?? "no outputs were compared")}`);
  const { artifact_seconds: own, cpu_provider_seconds: onCpu, runs, machine } = latency;
  const verdict =
    own <= onCpu ? `${(onCpu / own).toFixed(1)} times as fast` : `${(own / onCpu).toFixed(1)} times as slow`;
  const unpacked = latency.cpu_prepacked ? "" : " The CPU provider lacked the memory to prepack its weights.";
  return figure(
    `One inference is ${verdict}. Medians of ${count(runs, "run")} on ${machine}, with ${latency.case.description}.${unpacked}`,
    timeBars(["The source, on the CPU provider", onCpu], ["The artifact", own]),
  );
}
