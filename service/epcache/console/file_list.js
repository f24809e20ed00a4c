// The chosen files, as the form lists them.

import { action, h, prose } from "./dom.js";
import { count, size, some } from "./format.js";

const MAX_ROWS = 200;
const MAX_MISSING_ROWS = 4;

export const fileRow = (name, text, kind = "dim", control = null) =>
  h("li", {}, h("code", {}, name), h("span", { class: kind }, prose(text)), control);

export function fileRows(selection, remove) {
  const { missing, needed, samples, files, models, isBundle, obstacles } = selection;
  const removal = (path) => action("Remove", () => remove(path), { "aria-label": `Remove ${path}` });
  const modelsFirst = [...new Set([...models.keys(), ...needed.keys()])].filter((path) => !obstacles.has(path));
  const unused = [...files.keys()].filter((path) => !needed.has(path) && !obstacles.has(path));
  const row = (path) =>
    fileRow(path, size(needed.get(path).size), "dim", (isBundle || models.has(path)) && removal(path));
  return [
    isBundle &&
      fileRow(
        selection.name,
        `${selection.isChat ? "a chat model" : count(models.size, "model")}, compiled as one bundle with the other files`,
      ),
    [...obstacles]
      .slice(0, MAX_ROWS)
      .map(([path, fault]) => fileRow(path, fault.replace(path, "").trim(), "bad", removal(path))),
    missing.length > MAX_MISSING_ROWS
      ? fileRow(some(missing, 2), "missing: add them, or drop the model's folder", "bad")
      : missing.map((path) => fileRow(path, "missing: add it", "bad")),
    [...samples.keys()].map((path) => fileRow(path, "sample inputs", "dim", removal(path))),
    modelsFirst.slice(0, MAX_ROWS).map(row),
    modelsFirst.length > MAX_ROWS && fileRow("…", `and ${modelsFirst.length - MAX_ROWS} more`),
    unused.length > 0 && fileRow(some(unused, 3), "not needed, and not sent"),
  ];
}
