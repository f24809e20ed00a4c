// How a quantised model agrees with its float source, and a chat model's pipeline with its decoder.

import { facts, h, note, section, table } from "./dom.js";
import { count, percentage, sentence, significant, size } from "./format.js";
import { shareBars } from "./pictures.js";

const MAX_RAISED = 10;
const BITS = { 8: "8 bits", 16: "16 bits", float: "float" };
const bitsOf = (to) => BITS[to] ?? to;

/** It is rounded down, so that it says 1 only if it is. */
const cosineText = (cosine) => (Math.floor(cosine * 1e4) / 1e4).toFixed(4);

export function quantisationText({ scheme, error, max_error: budget, compiled_inputs: compiled }) {
  const what = compiled ? "the compiled result" : "the quantised model, on the CPU,";
  return `Quantised to ${scheme}: ${what} is off from the float model by ${significant(error)}, of ${budget} allowed.`;
}

export function quantisationSection(found) {
  const bits = (title, shares) => {
    const rows = Object.entries(shares).map(([to, share]) => ({ name: bitsOf(to), text: percentage(share), share }));
    return h("div", {}, h("h3", {}, title), shareBars(title, rows));
  };
  const raised = ({ node, operator, kind, to, reason }) =>
    h("li", {}, h("code", {}, node), ` (${operator}), ${kind} to ${bitsOf(to)}: ${reason}`);
  return section(
    "What quantising cost",
    h(
      "div",
      { class: "stack" },
      h("p", {}, quantisationText(found)),
      facts({
        Cosine: found.cosine !== null && cosineText(found.cosine),
        "Top answers that agree": found.top_agreement !== null && percentage(found.top_agreement),
        Inputs: `${found.calibration_inputs} to calibrate, ${found.held_out_inputs} held out, of which the compiled result ran ${found.compiled_inputs}`,
        Weights: `${size(found.float_bytes)} became ${size(found.quantised_bytes)}`,
      }),
      h("div", { class: "pair" }, bits("Weights", found.weight_bits), bits("Activations", found.activation_bits)),
      found.raised_count > 0 &&
        h(
          "details",
          {},
          h("summary", {}, `${count(found.raised_count, "value")} got more bits`),
          h("ul", { "aria-label": "Raised" }, found.raised.slice(0, MAX_RAISED).map(raised)),
          note(found.raised_count > MAX_RAISED && "These are the most harmful. The manifest lists more."),
        ),
      h("p", { class: "dim" }, "These are agreements with the float model, not accuracy on a task."),
    ),
  );
}

export function conversationSection({ on_cpu: onCpu, compiled, stopped, tolerance }) {
  const outcome = (turn) =>
    turn ? [significant(turn.error), note(turn.same_token ? "same token" : "another token")] : "not run";
  const columns = {
    After: ([turn]) => turn.description,
    Tokens: ([turn]) => turn.tokens,
    "Error on the CPU": ([turn]) => outcome(turn),
    "Error compiled": ([, turn]) => outcome(turn),
  };
  const rows = onCpu.map((turn, n) => [turn, compiled[n]]);
  const rest = stopped ? ` The compiled graphs did not run all of it: ${sentence(stopped)}` : "";
  return section(
    "The chat that was tried",
    table("The chat", rows, columns),
    h("p", { class: "dim" }, `The scores for the next token against the source's; ${tolerance} is allowed.${rest}`),
  );
}
