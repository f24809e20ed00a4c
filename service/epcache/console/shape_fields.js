// The model's inputs, with a field for each size that it leaves free.

import { h, labelled } from "./dom.js";

const WHOLE_SHAPE = { pattern: "\\s*\\d+(\\s*[xX×,]\\s*\\d+)*\\s*", title: "As in 1x3x224x224" };
const SIZES = {
  pattern: "\\s*(\\d{1,9}|[1-9]\\d{0,8}(\\s*,\\s*[1-9]\\d{0,8})+)\\s*",
  title: "One size, or buckets as in 32,64,128",
};
const numbersIn = ({ value }) => (value.match(/\d+/g) ?? []).map(Number);
/** In a request, `./PATH:NAME` is one model's input. */
const scoped = ({ name, model }) => (model ? `./${model}:${name}` : name);
const placeOf = ({ model }) => (model ? ` in ${model}` : "");
const filled = (fields) => [...fields].filter(([, field]) => field.value.trim());
const namesIn = (inputs) =>
  inputs.flatMap(({ shape }) => shape ?? []).filter((each) => typeof each === "string" && each);

function inputList(inputs) {
  const describe = ({ type, shape }) =>
    `${type} ${shape ? `[${shape.map((d) => (d === "" ? "?" : d)).join(", ")}]` : ""}`;
  const rows = inputs.map((input) =>
    h("li", {}, h("code", {}, input.name), h("span", { class: "dim" }, describe(input) + placeOf(input))),
  );
  return h("ul", { class: "inputs", "aria-label": "Inputs" }, rows);
}

export function shapeFields(inputs) {
  const field = (name, attributes) => h("input", { name, placeholder: "free", "data-option": "shapes", ...attributes });
  const unnamed = inputs.filter(({ isTensor, shape }) => isTensor && (!shape || shape.includes("")));
  const dims = new Map(namesIn(inputs).map((name) => [name, field(`dim ${name}`, SIZES)]));
  const shapes = new Map(unnamed.map((input) => [scoped(input), field(`shape ${scoped(input)}`, WHOLE_SHAPE)]));
  const sized = (isWanted) =>
    filled(dims)
      .map(([name, each]) => [name, numbersIn(each)])
      .filter(([, sizes]) => isWanted(sizes.length));
  const bucketNote = h("small", {});
  function explainBuckets() {
    const found = sized((many) => many > 1).map(
      ([name, sizes]) => `${name} has a graph for each of ${sizes.join(" and ")}.`,
    );
    bucketNote.textContent =
      found.join(" ") ||
      (dims.size ? "Several sizes, as in 32,64,128, give a graph for each, and inputs are padded to fit." : "");
  }
  // The server works out a sum such as `past + new` from its terms, and other names from a whole shape.
  const implied = new Set(namesIn(unnamed));
  const isSum = (name) => name.includes("+") && name.split("+").every((term) => dims.has(term.trim()) || term >= 0);
  const essential = [...[...dims].filter(([name]) => !implied.has(name) && !isSum(name)), ...shapes];
  const fields = [
    [...dims].map(([name, each]) => labelled(name, each)),
    unnamed.map((input) => labelled(`shape of ${input.name}${placeOf(input)}`, shapes.get(scoped(input)))),
  ];
  return {
    element: h(
      "fieldset",
      {},
      h("legend", {}, "Inputs"),
      inputList(inputs),
      h("div", { class: "row ends" }, fields),
      bucketNote,
    ),
    read: () => ({
      dims: Object.fromEntries(sized((many) => many === 1).map(([name, [size]]) => [name, size])),
      buckets: Object.fromEntries(sized((many) => many > 1)),
      shapes: Object.fromEntries(filled(shapes).map(([name, each]) => [name, numbersIn(each)])),
    }),
    /** Has the form ask for every size, if there is a `target` that needs them. */
    requireFor(target) {
      explainBuckets();
      for (const [name, each] of essential) {
        const isLacking = target && !each.value.trim();
        each.setCustomValidity(isLacking ? `${target} compiles fixed shapes only. Give the size of ${name}.` : "");
        each.placeholder = target ? "needed" : "free";
      }
    },
  };
}
