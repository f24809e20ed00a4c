// Numbers, times and shapes, for people.

const UNITS = ["bytes", "KiB", "MiB", "GiB", "TiB"];
const digits = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
  return `${digits(bytes / 1024 ** power)} ${UNITS[power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${digits(seconds * 1000)} ms`;
  if (seconds < 120) return `${digits(seconds)} s`;
  return seconds < 7200 ? `${digits(seconds / 60)} min` : `${digits(seconds / 3600)} h`;
}

export const count = (number, thing) => `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;
export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const short = (digest) => digest.slice(0, 12);

export function fixedShapes({ dims, shapes }) {
  const named = Object.entries(dims).map(([name, value]) => `${name}=${value}`);
  return [...named, ...Object.entries(shapes).map(([name, shape]) => `${name}=${shape.join("x")}`)].join(", ");
}
