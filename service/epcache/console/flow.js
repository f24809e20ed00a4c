// The data flow of a compiled graph: its partitions, what stayed on the CPU, and which reads from which.

import { h } from "./dom.js";
import { count, percentage, some } from "./format.js";
import { figure } from "./pictures.js";
import { repairList } from "./proof.js";

const MAX_OPERATORS = 8;
const LOW_SHARE = 0.5;
const UNRECORDED = "The release that built it did not record its data flow. Compile it with force to see that.";
const counted = (operators) =>
  Object.entries(operators).map(([name, times]) => (times > 1 ? `${times} × ${name}` : name));

function nodeNames({ nodes, operators }) {
  const more = Object.values(operators).reduce((sum, times) => sum + times, 0) - nodes.length;
  return nodes.length > 0 && [nodes.map((name) => [h("code", {}, name), " "]), more > 0 && `and ${more} more`];
}

/** One box for each row, from the inputs down to the outputs. `reads` are the rows that a box reads from. */
function boxesOf({ inputs, parts, outputs, parts_left_out: leftOut }, repairs) {
  const numbers = { partition: 0, cpu: 0 };
  const rowsOf = ({ reads, inputs: own }) => [...(own.length ? [0] : []), ...reads.map((part) => part + 1)];
  const boxes = parts.map((part) => ({
    kind: part.kind === "partition" ? "compiled" : "cpu",
    name: part.kind === "partition" ? `Partition ${++numbers.partition}` : `CPU part ${++numbers.cpu}`,
    text: some(counted(part.operators), MAX_OPERATORS),
    nodes: nodeNames(part),
    reads: rowsOf(part),
    inputs: part.inputs,
    repairs: repairs.filter(({ output }) => part.repaired.includes(output)),
  }));
  const makers = parts.flatMap((part, n) => (part.outputs.length ? [n + 1] : []));
  return [
    { kind: "end", name: "Inputs", text: some(inputs) || "none", reads: [] },
    ...boxes,
    ...(leftOut ? [{ kind: "end", name: "…", text: `${count(leftOut, "more part")}, not drawn`, reads: [] }] : []),
    { kind: "end", name: "Outputs", text: some(outputs), reads: makers },
  ];
}

/** Arrows that pass a box go round it. Those from one box share a lane, which is free again after the last. */
function arrowsOf(boxes) {
  const laneEnds = [];
  return boxes.flatMap((_, from) => {
    const readers = boxes.flatMap(({ reads }, to) => (reads.includes(from) ? [to] : []));
    let lane = laneEnds.findIndex((end) => end <= from);
    if (readers.at(-1) > from + 1) laneEnds[lane < 0 ? (lane = laneEnds.length) : lane] = readers.at(-1);
    return readers.map((to) => ({ from, to, lane: to === from + 1 ? null : lane }));
  });
}

function drawArrow({ from, to, lane }, lanes) {
  // Each box takes two rows of the grid, and the gap below it one. A line leaves and meets boxes in their middle.
  const isStraight = lane === null;
  const style = isStraight
    ? { gridRow: 3 * from + 3 }
    : { gridRow: `${3 * from + 2} / ${3 * to + 2}`, width: `calc(0.9rem + ${lane} * min(0.7rem, ${18 / lanes}vw))` };
  return h("li", { class: isStraight ? "arrow down" : "arrow round", "aria-hidden": "true", style });
}

function drawBox({ kind, name, text, nodes, reads, inputs = [], repairs = [] }, row, boxes) {
  const sources = reads.map((source) => (source ? boxes[source].name : some(inputs, 3)));
  return h(
    "li",
    { class: `box ${kind}`, style: { gridRow: `${3 * row + 1} / span 2` } },
    h("strong", {}, name),
    h("span", {}, text),
    nodes && h("div", { class: "nodes" }, nodes),
    sources.length > 0 && h("small", {}, `from ${some(sources)}`),
    repairs.length > 0 && repairList(repairs, `Repairs in ${name}`),
  );
}

/** How much is compiled. An artifact of an earlier release does not say. */
export function shareText({ compute_share: share }) {
  if (typeof share !== "number") return null;
  const warning =
    share < LOW_SHARE ? " Most of the model runs on the CPU, so it may be no faster than the source." : "";
  return `Compiled: ${percentage(share)} of the arithmetic.${warning}`;
}

/** One line for each cause. */
function causeLines(left) {
  const causes = new Map();
  for (const { operator, count: times, reason } of left) {
    causes.set(reason, [...(causes.get(reason) ?? []), `${times} × ${operator}`]);
  }
  return [...causes].map(([reason, operators]) =>
    h("li", {}, some(operators, MAX_OPERATORS), reason && h("span", { class: "dim" }, `: ${reason}`)),
  );
}

export function flowPicture({ report, flow }) {
  const reasons = causeLines(report.cpu_operators);
  const left = report.nodes_on_cpu ? count(report.nodes_on_cpu, "node") : "none";
  const sizes = `${count(report.preparation.nodes_after, "node")} became ${count(report.partitions, "partition")}`;
  const caption = [`The prepared graph's ${sizes}, and ${left} stayed on the CPU.`, h("ul", {}, reasons)];
  if (!flow) return figure(caption, h("p", { class: "dim" }, UNRECORDED));
  const boxes = boxesOf(flow, report.repairs);
  const arrows = arrowsOf(boxes);
  const lanes = 1 + Math.max(0, ...arrows.map(({ lane }) => lane ?? 0));
  const drawn = [boxes.map(drawBox), arrows.map((arrow) => drawArrow(arrow, lanes))];
  return figure(caption, h("ol", { class: "flow", "aria-label": "The graph's data flow" }, drawn));
}
