// Lead from an error's advice to the controls that follow it.

import { action, h } from "./dom.js";

const REMEDIES = [
  { option: "shapes", label: "Change the shapes", advice: /--dim|--shape|\(dim|the shapes/ },
  { option: "quantize", label: "Quantise it", advice: /--quantize|\(quantize\)/ },
  { option: "maxError", label: "Allow a larger error", advice: /max[_-]error/ },
  { option: "ranges", label: "Give the inputs' ranges", advice: /--range|\(ranges?\)/ },
  { option: "fix", label: "Make an input a constant", advice: /--fix|\(fix\)/ },
  { option: "tolerance", label: "Set the tolerance", advice: /\(tolerance\)/ },
  { option: "precision", label: "Choose a precision", advice: /precision|computes in/ },
  { option: "budget", label: "Set the memory budget", advice: /budget/ },
  { option: "toolchain", label: "Choose a toolchain", advice: /toolchain/ },
  { option: "cpu", label: "Keep nodes on the CPU", advice: /\(cpu\)|--cpu/ },
  { option: "verify", label: "Change the proof", advice: /\(require\)|verify/ },
  { option: "options", label: "Change the provider options", advice: /\boption\b/ },
  { option: "target", label: "Choose another target", advice: /(another|other) target/ },
  { option: "keepFailed", label: "Carry failed models over", advice: /\bkeep_failed\b/ },
];

/** `form()` gives the choices as they are when a button is pressed. */
export function remedies(detail, form) {
  const named = REMEDIES.filter(({ option, advice }) => advice.test(detail) && form()?.has(option));
  return h(
    "div",
    { class: "row" },
    named.map(({ option, label }) => action(label, () => form()?.pointAt(option))),
  );
}
