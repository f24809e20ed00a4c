// The form between a model and its builds: shapes, targets and the proof.

import { h } from "./dom.js";

const isFree = (dimension) => typeof dimension === "string";
const labelled = (text, control) => h("label", { class: "field" }, h("span", {}, text), control);
const filled = (fields) => [...fields].filter(([, field]) => field.value.trim());

function inputList(inputs) {
  const describe = ({ type, shape }) =>
    `${type} ${shape ? `[${shape.map((d) => (d === "" ? "?" : d)).join(", ")}]` : ""}`;
  const rows = inputs.map((input) =>
    h("li", {}, h("code", {}, input.name), h("span", { class: "dim" }, describe(input))),
  );
  return h("ul", { class: "inputs", "aria-label": "Inputs" }, rows);
}

/** The list has one entry for all of Qualcomm's SoCs. */
function socBox() {
  const box = h("input", { type: "checkbox", value: "qnn-soc-", onchange: () => (number.required = box.checked) });
  function oninput() {
    box.value = `qnn-soc-${Number(number.value)}`;
    number.required = box.checked = Boolean(number.value);
  }
  const number = h("input", {
    type: "number",
    min: 1,
    max: 9999,
    "aria-label": "Qualcomm's number for the SoC",
    oninput,
  });
  return h("div", { class: "target" }, h("label", { class: "row" }, box, "qnn-soc-"), number);
}

function targetBox(target, checked) {
  if (target.name === "qnn-soc-N") return socBox();
  const notes = [target.precisions[0], target.static_shapes && "fixed shapes", !target.proven_by && "unproven"];
  const box = h("input", { type: "checkbox", value: target.name, checked });
  const label = h("span", {}, target.name, h("small", {}, notes.filter(Boolean).join(", ")));
  return h("label", { class: "target" }, box, label);
}

/** `read()` gives the options of one build for each chosen target. */
export function choices({ inputs }, offer) {
  const names = new Set(inputs.flatMap(({ shape }) => shape ?? []).filter((each) => isFree(each) && each));
  const number = () => h("input", { type: "number", min: 0, max: 2 ** 31 - 1, placeholder: "free" });
  const dims = new Map([...names].map((name) => [name, number()]));
  const whole = () =>
    h("input", { pattern: "\\s*\\d+(\\s*[xX×,]\\s*\\d+)*\\s*", title: "As in 1x3x224x224", placeholder: "free" });
  const unnamed = inputs.filter(({ isTensor, shape }) => isTensor && (!shape || shape.includes("")));
  const shapes = new Map(unnamed.map(({ name }) => [name, whole()]));
  const usual = offer.aliases["openvino-cpu"];
  const targets = h(
    "div",
    { class: "targets" },
    offer.targets.map((each) => targetBox(each, each.name === usual)),
  );
  const verify = h(
    "select",
    {},
    h("option", { value: "outputs" }, "that it loads, and its outputs match"),
    h("option", { value: "required" }, "the same, and fail unless all are compared"),
    h("option", { value: "load" }, "only that it loads"),
  );
  const cpu = h("input", { class: "wide", placeholder: "operator types or nodes, with commas" });
  const fields = [
    [...dims].map(([name, field]) => labelled(name, field)),
    [...shapes].map(([name, field]) => labelled(`shape of ${name}`, field)),
  ];
  const element = [
    h("fieldset", {}, h("legend", {}, "Inputs"), inputList(inputs), h("div", { class: "row" }, fields)),
    h("fieldset", {}, h("legend", {}, "Targets"), offer.targets.length ? targets : "No worker is running."),
    labelled("Prove", verify),
    labelled("Keep on the CPU", cpu),
  ];

  function read() {
    const common = {
      dims: Object.fromEntries(filled(dims).map(([name, { value }]) => [name, Number(value)])),
      shapes: Object.fromEntries(filled(shapes).map(([name, { value }]) => [name, value.match(/\d+/g).map(Number)])),
      ...(verify.value === "required" ? { verify: "outputs", require: "outputs" } : { verify: verify.value }),
      cpu: cpu.value.split(",").flatMap((name) => name.trim() || []),
    };
    return [...targets.querySelectorAll(":checked")].map(({ value }) => ({ ...common, target: value }));
  }
  return { element, read };
}
