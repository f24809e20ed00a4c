// An artifact's three pictures. Each has its figures in words too.

import { h } from "./dom.js";
import { count, duration, size } from "./format.js";

const MIB = 1 << 20;
const MAX_PIECES = 40;
const MAX_NAMED = 5;
const share = (part, whole) => `${(100 * part) / (whole || 1)}%`;
const figure = (caption, ...children) => h("figure", {}, children, h("figcaption", {}, caption));

function some(names) {
  return (
    names.slice(0, MAX_NAMED).join(", ") + (names.length > MAX_NAMED ? ` and ${names.length - MAX_NAMED} more` : "")
  );
}

/** Each partition alone, and the CPU's nodes between two partitions together. */
function piecesOf(operators) {
  const pieces = [];
  let partitions = 0;
  for (const operator of operators) {
    if (operator === "EPContext") pieces.push({ partition: ++partitions });
    else {
      if (!pieces.at(-1)?.counts) pieces.push({ counts: new Map() });
      const { counts } = pieces.at(-1);
      counts.set(operator, (counts.get(operator) ?? 0) + 1);
    }
  }
  return pieces;
}

/** `graph` is the compiled model's own. */
export function graphPicture({ report, target }, graph) {
  const box = (kind, name, text) => h("li", { class: kind }, h("strong", {}, name), h("span", {}, text));
  const ends = (name, values) => box("end", name, some(values.map((value) => value.name)) || "none");
  const pieces = piecesOf(graph.operators);
  const boxes = pieces
    .slice(0, MAX_PIECES)
    .map(({ partition, counts }) =>
      partition
        ? box("compiled", `Partition ${partition}`, `compiled for ${target}`)
        : box("cpu", "On the CPU", some([...counts].map(([name, times]) => (times > 1 ? `${times} × ${name}` : name)))),
    );
  const rest = pieces.length > MAX_PIECES && box("end", "…", `${pieces.length - MAX_PIECES} more parts`);
  const reasons = report.cpu_operators.map(({ operator, count: times, reason }) =>
    h("li", {}, `${times} × ${operator}`, reason && h("span", { class: "dim" }, `: ${reason}`)),
  );
  const left = report.nodes_on_cpu
    ? `${count(report.nodes_on_cpu, "node")} stayed on the CPU`
    : "none stayed on the CPU";
  return figure(
    [`The prepared graph has ${count(report.preparation.nodes_after, "node")}, and ${left}.`, h("ul", {}, reasons)],
    h(
      "ol",
      { class: "flow", "aria-label": "The graph, in its order" },
      ends("Inputs", graph.inputs),
      boxes,
      rest,
      ends("Outputs", graph.outputs),
    ),
  );
}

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
  const blob = files.slice(1).reduce((sum, file) => sum + file.size, 0);
  const peak = Math.max(...phases.map((phase) => phase.peak_heap_bytes));
  const top = 1.15 * Math.max(peak, blob, 1);

  function column({ name, seconds, peak_heap_bytes: highest, heap_mib: course }) {
    const heights = (course.length ? course.map((mib) => mib * MIB) : [highest]).map((bytes) => 1 - bytes / top);
    const points = ["0,1", ...heights.flatMap((y, n) => [`${n},${y}`, `${n + 1},${y}`]), `${heights.length},1`];
    const frame = { viewBox: `0 0 ${heights.length} 1`, preserveAspectRatio: "none", "aria-hidden": "true" };
    const label = [h("strong", {}, name), h("span", {}, duration(seconds)), h("span", {}, size(highest))];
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

export function startPicture({ report: { startup } }) {
  const { with_artifact_seconds: loaded, without_artifact_seconds: compiled } = startup;
  const bar = (kind, name, seconds) =>
    h(
      "li",
      {},
      h("span", {}, name),
      h("strong", {}, seconds === null ? "not measured" : duration(seconds)),
      h("div", { class: kind, style: { width: share(seconds ?? 0, Math.max(loaded ?? 0, compiled)) } }),
    );
  const gain = loaded && compiled / loaded >= 1.1 ? `It opens ${(compiled / loaded).toFixed(1)} times as fast. ` : "";
  return figure(
    `${gain}Measured once, on the machine that built it.`,
    h(
      "ul",
      { class: "bars" },
      bar("cpu", "Without: compile the source", compiled),
      bar("compiled", "With: open the artifact", loaded),
    ),
  );
}
