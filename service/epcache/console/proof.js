// What was proven of an artifact, and by what.

import { facts, h, prose } from "./dom.js";
import { count, moment, sentence, significant } from "./format.js";

const PROVERS = {
  provider: "the provider itself, on the build machine's hardware",
  emulator: "the provider's emulator, not a real device",
};
const REPAIRS = { kept_on_cpu: "kept on the CPU", rewritten: "rewritten" };
const milliseconds = (seconds) => `${significant(seconds * 1000)} ms`;

function agentText(by, agent, device) {
  const where = `${by === "emulator" ? "an emulator" : "the provider itself"} on the agent ${agent.name}`;
  if (!device) return where;
  const { name, platform, load_seconds: load, inference_seconds: inference } = device;
  const loads = load === null ? "" : `. There it loads in ${milliseconds(load)}`;
  const runs = inference === null ? "" : `, and one inference takes ${milliseconds(inference)}`;
  return `${where}: ${name}, ${platform}${loads}${runs}`;
}

export function proofText({ verified, by, reason, samples, held_out: heldOut, errors, tolerance, agent, device }) {
  if (verified === "none") return `Nothing was proven: ${sentence(reason ?? "")}`;
  const worst = Math.max(0, ...Object.values(errors));
  const claim =
    verified === "outputs"
      ? `It loads, and its outputs match the source's on ${samples ? "sample" : heldOut ? "held-out" : "generated"} inputs ` +
        `(largest error ${significant(worst)}, tolerance ${significant(tolerance)}).`
      : "It loads. Its outputs were not compared.";
  const prover = agent ? agentText(by, agent, device) : (PROVERS[by] ?? `the ${by} runtime, not ONNX Runtime's plugin`);
  return `${claim} Proven by ${prover}.${reason ? ` Note: ${sentence(reason)}` : ""}`;
}

/** The inputs and the nodes that a proof tried, and what it did not get to. */
export function proofScope({ cases, node_kinds: kinds, left_out: leftOut, notes }) {
  const tried = ({ description, inputs }) => h("details", {}, h("summary", {}, description), facts(inputs));
  const item = (text) => h("li", {}, text);
  return [
    cases.length > 0 && [h("h3", {}, "Inputs tried"), cases.map(tried)],
    kinds > 0 && h("p", {}, `Tried alone, on hard inputs: ${count(kinds, "kind")} of node.`),
    notes.length > 0 && [h("h3", {}, "How it was compared"), h("ul", { "aria-label": "Notes" }, notes.map(item))],
    leftOut.length > 0 && [h("h3", {}, "Left out"), h("ul", { "aria-label": "Left out" }, leftOut.map(item))],
  ];
}

export function repairList(repairs, label = "Repairs") {
  const item = ({ node, operator, error, action }) =>
    h("li", {}, h("code", {}, node), ` (${operator}) was ${REPAIRS[action] ?? action}: ${error}`);
  return h("ul", { "aria-label": label }, repairs.map(item));
}

/** Whether the hardware that it is for has run it, where no proof above says so. */
export function deviceGap({ device, proofs }) {
  const hasRun = proofs.some((proof) => proof.device || proof.by === "provider");
  return (
    device !== "cpu" &&
    !hasRun &&
    h("p", {}, `No real ${device.toUpperCase()} has run it. An agent on one can prove it there.`)
  );
}

export const actor = ({ kind, name }) => `the ${kind} ${name}`;

export function reinstatementList({ reinstatements }) {
  const undone = ({ at, by, detail }) =>
    h("li", {}, h("span", { class: "dim" }, `${moment(at)}${by ? `, for ${actor(by)}` : ""}: `), prose(detail));
  const item = ({ at, by, disproofs }) =>
    h("li", {}, `${moment(at)}, ${by ? actor(by) : "an administrator"} undid:`, h("ul", {}, disproofs.map(undone)));
  return h("ul", { "aria-label": "Reinstatements" }, reinstatements.map(item));
}

export function failedProofs({ disproofs, files }) {
  function item({ at, detail, samples, agent, by, files: wrong }) {
    const where = agent ? `, on the agent ${agent.name}` : "";
    const whose = by ? `, for ${actor(by)}` : "";
    const which = files.every(({ sha256 }) => wrong.includes(sha256)) ? "These files" : "An earlier build";
    const head = `${which}, ${moment(at)}${samples ? ", on sample inputs" : ""}${where}${whose}: `;
    return h("li", {}, h("span", { class: "dim" }, head), prose(detail));
  }
  return h("ul", { "aria-label": "Failed proofs" }, disproofs.map(item));
}

/** Whether machines can check it, and what they say that they found. */
export function selfTestText({ self_test: file, self_tests_passed: passed, self_tests_failed: failed }) {
  if (!file) return "It has no self-test, so a machine cannot check it on its own device.";
  const reported = `It has passed on ${count(passed, "real device")}, failed on ${failed}, by their own reports, which prove nothing.`;
  return `It has a self-test. ${passed + failed ? reported : "No real device has reported on it."}`;
}
