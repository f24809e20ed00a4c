// Numbers, times and shapes, for people.

const UNITS = ["bytes", "KiB", "MiB", "GiB", "TiB"];
const digits = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
  return `${digits(bytes / 1024 ** power)} ${UNITS[power]}`;
}

export function duration(seconds) {
  if (seconds > 0 && seconds < 0.001) return `${digits(seconds * 1e6)} µs`;
  if (seconds < 1) return `${digits(seconds * 1000)} ms`;
  if (seconds < 120) return `${digits(seconds)} s`;
  return seconds < 7200 ? `${digits(seconds / 60)} min` : `${digits(seconds / 3600)} h`;
}

/** It says 0% or 100% only if the share is exactly that. */
export function percentage(share) {
  if (share > 0 && share < 0.001) return "under 0.1%";
  return share > 0.999 && share < 1 ? "over 99.9%" : `${Math.round(share * 1000) / 10}%`;
}

export const count = (number, thing) => `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;
export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const clockTime = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
export const significant = (value) =>
  value && value < 0.001 ? value.toExponential(1) : String(Number(value.toPrecision(2)));
export const sentence = (text) => text.replace(/\.?$/, ".");
export const short = (digest) => digest.slice(0, 12);

/** A few names, and how many more there are. */
export function some(names, most = 5) {
  return names.slice(0, most).join(", ") + (names.length > most ? ` and ${names.length - most} more` : "");
}

export function fixedShapes({ dims = {}, shapes = {} }) {
  const named = Object.entries(dims).map(([name, value]) => `${name}=${value}`);
  return [...named, ...Object.entries(shapes).map(([name, shape]) => `${name}=${shape.join("x")}`)].join(", ");
}

/** What tells a build from the others of its model and target. */
export function variant(build) {
  const { precision, options = {}, cpu = [], memory_budget: budget, toolchain = "default" } = build;
  const { buckets = {}, ranges = {}, fix = {}, quantize, decoder_graph: graph } = build;
  const parts = [
    fixedShapes(build),
    ...Object.entries(buckets).map(([name, sizes]) => `${name}=${sizes.join(",")}`),
    ...Object.entries(ranges).map(([name, ends]) => `${name}=${ends.join(":")}`),
    ...Object.entries(fix).map(([name, value]) => `${name}=${value}`),
    quantize,
    graph && `${graph} graph`,
    precision,
    ...Object.entries(options).map(([name, value]) => `${name}=${value}`),
    cpu.length && `${some(cpu, 2)} on the CPU`,
    budget && `budget ${typeof budget === "number" ? size(budget) : budget}`,
    toolchain !== "default" && `toolchain ${toolchain}`,
  ];
  return parts.filter(Boolean).join(", ");
}

/** A title as the start of a file's name. A version's colon becomes a hyphen. */
export function fileStem(title) {
  const plain = title.replace(/\.onnx$/i, "").replace(/[\\/<>"|?*\p{Cc}]/gu, "_");
  const [name, ...version] = plain.split(":").map((part) => [...part]);
  const end = version.flatMap((part) => ["-", ...part]).slice(0, 28);
  return [...name.slice(0, 56 - end.length), ...end].join("");
}
