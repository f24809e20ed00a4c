// The model's inputs, with a field for each size that it leaves free.

import { h, labelled } from "./dom.js";

const WHOLE_SHAPE = { pattern: "\\s*\\d+(\\s*[xX×,]\\s*\\d+)*\\s*", title: "As in 1x3x224x224" };
const filled = (fields) => [...fields].filter(([, field]) => field.value.trim());
const namesIn = (inputs) =>
  inputs.flatMap(({ shape }) => shape ?? []).filter((each) => typeof each === "string" && each);

function inputList(inputs) {
  const describe = ({ type, shape }) =>
    `${type} ${shape ? `[${shape.map((d) => (d === "" ? "?" : d)).join(", ")}]` : ""}`;
  const rows = inputs.map((input) =>
    h("li", {}, h("code", {}, input.name), h("span", { class: "dim" }, describe(input))),
  );
  return h("ul", { class: "inputs", "aria-label": "Inputs" }, rows);
}

export function shapeFields(inputs) {
  const field = (name, attributes) => h("input", { name, placeholder: "free", "data-option": "shapes", ...attributes });
  const unnamed = inputs.filter(({ isTensor, shape }) => isTensor && (!shape || shape.includes("")));
  const size = { type: "number", min: 0, max: 2 ** 31 - 1 };
  const dims = new Map(namesIn(inputs).map((name) => [name, field(`dim ${name}`, size)]));
  const shapes = new Map(unnamed.map(({ name }) => [name, field(`shape ${name}`, WHOLE_SHAPE)]));
  // The server works out a sum such as `past + new` from its terms, and other names from a whole shape.
  const implied = new Set(namesIn(unnamed));
  const isSum = (name) => name.includes("+") && name.split("+").every((term) => dims.has(term.trim()) || term >= 0);
  const essential = [...[...dims].filter(([name]) => !implied.has(name) && !isSum(name)), ...shapes];
  const fields = [
    [...dims].map(([name, each]) => labelled(name, each)),
    [...shapes].map(([name, each]) => labelled(`shape of ${name}`, each)),
  ];
  return {
    element: h("fieldset", {}, h("legend", {}, "Inputs"), inputList(inputs), h("div", { class: "row" }, fields)),
    read: () => ({
      dims: Object.fromEntries(filled(dims).map(([name, { value }]) => [name, Number(value)])),
      shapes: Object.fromEntries(filled(shapes).map(([name, { value }]) => [name, value.match(/\d+/g).map(Number)])),
    }),
    /** Has the form ask for every size, if there is a `target` that needs them. */
    requireFor(target) {
      for (const [name, each] of essential) {
        const isLacking = target && !each.value.trim();
        each.setCustomValidity(isLacking ? `${target} compiles fixed shapes only. Give the size of ${name}.` : "");
        each.placeholder = target ? "needed" : "free";
      }
    },
  };
}
