// What a build gave: an artifact or a bundle, with the ways to take it away.

import { h, link, problemText } from "./dom.js";
import { shareText } from "./flow.js";
import { count, size } from "./format.js";
import { proofText, repairList } from "./proof.js";
import { clientLines } from "./snippets.js";
import { artifactTaking, bundleTaking } from "./taking.js";

const sizeOf = ({ files }) => size(files.reduce((sum, file) => sum + file.size, 0));
const partsOf = (report) =>
  `${count(report.partitions, "partition")}, ${count(report.nodes_on_cpu, "node")} on the CPU`;

function artifact(answer, build, source) {
  const { report, key, model, target } = answer;
  const share = shareText(report);
  const python = source && clientLines("session", source, { ...build, target });
  return [
    share && h("p", {}, h("strong", {}, share)),
    h("p", {}, h("code", {}, model), ` for ${target}: ${sizeOf(answer)}, ${partsOf(report)}.`),
    h("p", { class: "dim" }, proofText(report.proof)),
    report.cut_to_fit && h("p", { class: "dim" }, report.cut_to_fit),
    report.repairs.length > 0 && repairList(report.repairs),
    !answer.disproved && artifactTaking(answer, { model, python }, link("artifacts", key, "See the artifact")),
  ];
}

function bundle(answer, build, source) {
  const model = ([path, { key, report }]) =>
    h(
      "li",
      {},
      link("artifacts", key, path),
      `: ${shareText(report) ?? ""} ${partsOf(report)}. `,
      h("span", { class: "dim" }, proofText(report.proof)),
    );
  return [
    h("p", {}, `A bundle for ${answer.target}: ${count(answer.files.length, "file")}, ${sizeOf(answer)}.`),
    h("ul", { "aria-label": "Models" }, Object.entries(answer.models).map(model)),
    Object.entries(answer.failed).map(([path, { detail }]) => problemText(`${path} stays as it is. ${detail}`)),
    bundleTaking(answer, source, clientLines("bundle", source, { ...build, target: answer.target })),
  ];
}

/** `source` is the path or the name that an application has for the model, where that is known. */
export const result = (answer, build, source) => ({ bundle, artifact })[answer.kind](answer, build, source);
