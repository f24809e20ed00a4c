// The form between a model and its builds: shapes, targets, the proof, and the options that an error may call for.

import { get } from "./api.js";
import { fill, h, labelled, notify } from "./dom.js";
import { shapeFields } from "./shape_fields.js";

const listed = (field) => field.value.split(",").flatMap((each) => each.trim() || []);
const pairs = (field) => listed(field).map((pair) => pair.match(/(.*?)\s*=\s*(.*)/).slice(1));
const numberIn = ({ value }) => (value ? Number(value) : null);
const PAIRS = "[^=,]+=[^,]+(,[^=,]+=[^,]+)*,?\\s*";
const control = (tag, name, attributes, ...children) => h(tag, { name, "data-option": name, ...attributes }, children);
const select = (name, choices) =>
  control(
    "select",
    name,
    {},
    Object.entries(choices).map(([value, text]) => h("option", { value }, text)),
  );
const checkbox = (name, attributes) =>
  h("input", { type: "checkbox", name: `target ${name}`, "data-option": "target", ...attributes });

/** A template, such as one for all of a vendor's chips, ends in N, for which the user types a number. */
function templateBox({ name, hardware }) {
  const box = checkbox(name, {});
  const oninput = () => (box.checked = Boolean(number.value));
  const label = `The number in ${name}`;
  const number = h("input", { type: "number", name: "soc", min: 1, max: 9999, "aria-label": label, oninput });
  const prefix = h("label", { class: "row" }, box, name.slice(0, -1));
  return { element: h("div", { class: "target", title: hardware }, prefix, number), box, number };
}

function targetBox(target, checked) {
  if (target.name.endsWith("-N")) return templateBox(target);
  const notes = [target.precisions[0], target.static_shapes && "fixed shapes", !target.proven_by && "unproven"];
  const box = checkbox(target.name, { checked });
  const label = h("span", {}, target.name, h("small", {}, notes.filter(Boolean).join(", ")));
  return { element: h("label", { class: "target", title: target.hardware }, box, label), box };
}

export class Choices {
  #shapes;
  #targets = [];
  #targetList = h("div", { class: "targets" });
  #fields;
  #more;

  #quantising;

  /** `offer` is the server's list of targets. `calibration` has the controls that choose that data. */
  constructor({ inputs, isBundle, isChat }, offer, calibration) {
    const toolchains = Object.fromEntries(["default", ...offer.toolchains].map((name) => [name, name]));
    const fields = (this.#fields = {
      verify: select("verify", {
        outputs: "that it loads, and its outputs match",
        required: "the same, and fail unless all are compared",
        load: "only that it loads",
      }),
      cpu: control("input", "cpu", { class: "wide", placeholder: "operator types or nodes, with commas" }),
      tolerance: control("input", "tolerance", { type: "number", min: 0, step: "any", placeholder: "by rounding" }),
      precision: select("precision", { "": "the target's own", f32: "f32", bf16: "bf16", f16: "f16" }),
      budget: control("input", "budget", {
        pattern: "\\s*[\\d.]+\\s*[MGmg]i?[Bb]\\s*",
        title: "As in 768MiB",
        placeholder: "none",
      }),
      toolchain: select("toolchain", toolchains),
      options: control("input", "options", {
        pattern: PAIRS,
        title: "As in vtcm_mb=2",
        placeholder: "NAME=VALUE",
      }),
      ranges: control("input", "ranges", {
        pattern: PAIRS,
        title: "As in pixels=0:255",
        placeholder: "INPUT=LOW:HIGH",
      }),
      fix: control("input", "fix", { pattern: PAIRS, title: "As in sr=16000", placeholder: "INPUT=VALUE" }),
      quantize: select("quantize", {
        "": "no",
        w8a16: "w8a16: activations of 16 bits",
        w8a8: "w8a8: activations from 8 bits",
      }),
      maxError: control("input", "maxError", {
        type: "number",
        min: 0,
        max: 1,
        step: "any",
        placeholder: "the default",
      }),
      promptWindow: control("input", "promptWindow", { type: "number", min: 1, placeholder: "the default" }),
      contextLength: control("input", "contextLength", { type: "number", min: 4, placeholder: "the default" }),
      attention: select("attention", { "": "on the CPU", npu: "on the NPU" }),
      selfTestSamples: control("input", "selfTestSamples", { type: "checkbox" }),
      keepFailed: control("input", "keepFailed", { type: "checkbox" }),
    });
    fields.toolchain.addEventListener("change", () => this.#followToolchain().catch((error) => notify(error.message)));
    const further = [
      labelled("Ranges", fields.ranges),
      labelled("Constant inputs", fields.fix),
      labelled("Tolerance", fields.tolerance),
      labelled("Precision", fields.precision),
      labelled("Memory budget", fields.budget),
      labelled("Toolchain", fields.toolchain),
      labelled("Provider options", fields.options),
      h(
        "label",
        { class: "row" },
        fields.selfTestSamples,
        "Make the self-test of the samples, which whoever gets the result can then read",
      ),
    ];
    const chat = [
      labelled("Prompt window", fields.promptWindow),
      labelled("Context length", fields.contextLength),
      labelled("Attention", fields.attention),
    ];
    this.#quantising = h("div", { class: "row ends" }, labelled("Largest error", fields.maxError), calibration);
    // A pipeline sets its own shapes.
    this.#shapes = shapeFields(isChat ? [] : inputs);
    this.#more = h("details", {}, h("summary", {}, "More options"), h("div", { class: "row" }, further));
    this.#more.addEventListener("invalid", () => (this.#more.open = true), { capture: true });
    this.element = h(
      "div",
      { class: "stack", oninput: () => this.#validate() },
      isChat
        ? h("fieldset", {}, h("legend", {}, "The chat on an NPU, in tokens"), h("div", { class: "row" }, chat))
        : this.#shapes.element,
      h("fieldset", {}, h("legend", {}, "Targets"), this.#targetList),
      h("div", { class: "row" }, labelled("Prove", fields.verify), labelled("Keep on the CPU", fields.cpu)),
      !isChat && h("div", { class: "row ends" }, labelled("Quantise", fields.quantize), this.#quantising),
      isBundle &&
        h("label", { class: "row" }, fields.keepFailed, "Carry a model that cannot be compiled over as it is"),
      this.#more,
    );
    this.#offer(offer);
  }

  /** The options of one build for each chosen target. */
  read() {
    const { verify, cpu, tolerance, precision, budget, toolchain, options, keepFailed } = this.#fields;
    const { ranges, fix, quantize, maxError, promptWindow, contextLength, attention, selfTestSamples } = this.#fields;
    const common = {
      ...this.#shapes.read(),
      ranges: Object.fromEntries(
        pairs(ranges).map(([name, ends]) => [name, ends.split(":").map((each) => each.trim())]),
      ),
      fix: Object.fromEntries(pairs(fix)),
      ...(quantize.value && { quantize: quantize.value, max_error: numberIn(maxError) }),
      ...(selfTestSamples.checked && { self_test_samples: true }),
      prompt_window: numberIn(promptWindow),
      context_length: numberIn(contextLength),
      attention: attention.value || null,
      ...(verify.value === "required" ? { verify: "outputs", require: "outputs" } : { verify: verify.value }),
      ...(keepFailed.checked && { keep_failed: true }),
      cpu: listed(cpu),
      tolerance: numberIn(tolerance),
      precision: precision.value || null,
      memory_budget: budget.value.trim() || null,
      toolchain: toolchain.value,
      options: Object.fromEntries(pairs(options)),
    };
    return this.#chosen().map(({ name }) => ({ ...common, target: name }));
  }

  /** What is in the fields, for `restore`. */
  values() {
    return this.#controls().map((each) => [each.name, each.type === "checkbox" ? each.checked : each.value]);
  }

  async restore(values) {
    this.#set(values);
    this.#fields.toolchain.value ||= "default"; // it may have been removed
    if (this.#fields.toolchain.value !== "default") await this.#followToolchain(values);
    const { ranges, fix, tolerance, precision, budget, toolchain, options, selfTestSamples } = this.#fields;
    const isFilled = [ranges, fix, tolerance, precision, budget, options].some(({ value }) => value);
    this.#more.open = isFilled || selfTestSamples.checked || toolchain.value !== "default";
  }

  has(option) {
    return Boolean(this.#controlFor(option));
  }

  /** Puts the keyboard into an option's control. */
  pointAt(option) {
    const found = this.#controlFor(option);
    this.#more.open ||= this.#more.contains(found);
    found?.focus();
  }

  #controlFor(option) {
    return this.#controls().find((each) => each.dataset.option === option);
  }

  #controls() {
    return [...this.element.querySelectorAll("[name]")];
  }

  #set(values) {
    const byName = new Map(values);
    for (const each of this.#controls().filter(({ name }) => byName.has(name))) {
      each[each.type === "checkbox" ? "checked" : "value"] = byName.get(each.name);
    }
    this.#validate();
  }

  async #followToolchain(values = this.values()) {
    this.#offer(await get("/v1/targets", { toolchain: this.#fields.toolchain.value }));
    this.#set(values.filter(([name]) => name.startsWith("target ") || name === "soc"));
  }

  #offer({ targets, aliases, default_target: usual }) {
    this.#targets = targets.map((target) => ({
      ...target,
      ...targetBox(target, target.name === (aliases[usual] ?? usual)),
    }));
    fill(this.#targetList, targets.length ? this.#targets.map(({ element }) => element) : "No worker is running.");
    this.#validate();
  }

  #chosen() {
    const checked = this.#targets.filter(({ box }) => box.checked);
    return checked.map((each) =>
      each.number ? { ...each, name: `${each.name.slice(0, -1)}${Number(each.number.value) || "N"}` } : each,
    );
  }

  #validate() {
    const chosen = this.#chosen();
    const { precision, quantize, maxError } = this.#fields;
    this.#quantising.hidden = maxError.disabled = !quantize.value;
    this.#shapes.requireFor(chosen.find((each) => each.static_shapes)?.name);
    for (const { box, number } of this.#targets) if (number) number.required = box.checked;
    this.#targets[0]?.box.setCustomValidity(chosen.length ? "" : "Choose at least one target.");
    const unable = precision.value && chosen.find((each) => !each.precisions.includes(precision.value));
    precision.setCustomValidity(unable ? `${unable.name} computes in ${unable.precisions.join(" or ")}.` : "");
  }
}
