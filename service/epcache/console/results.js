// What a build gave: an artifact or a bundle, as it stands now, with the ways to take it away.

import { quantisationText } from "./agreement.js";
import { get } from "./api.js";
import { h, link, note, poll, problemText, prose, refresh } from "./dom.js";
import { shareText } from "./flow.js";
import { count, sentence, short, size, some } from "./format.js";
import { proofText, repairList } from "./proof.js";
import { clientLines } from "./snippets.js";
import { artifactTaking, bundleTaking } from "./downloads.js";

const FAULTS = {
  gone: "This result is no longer on the server: it was deleted or evicted. Compile again.",
  disproved: "This result was since shown to be wrong, and is no longer served. Compile again to repair it.",
  replaced: "Other files have since taken this result's place, as after a repair. Compile again to get them.",
};
const sizeOf = ({ files }) => size(files.reduce((sum, file) => sum + file.size, 0));
const partsOf = (report) =>
  `${count(report.partitions, "partition")}, ${count(report.nodes_on_cpu, "node")} on the CPU`;

/** What the proofs did not try, or tried on something else, such as a graph apart from its shared blob. */
const reservations = (reports) =>
  [...new Set(reports.flatMap(({ proof }) => [...proof.notes, ...proof.left_out]))].map((text) =>
    note(`Note: ${sentence(text)}`),
  );

/** All that finds a result again, and tells it from a later one under the same key. */
export const markOf = ({ kind, key, model, files }) => ({
  kind,
  key,
  model,
  files: files.slice(0, 1).map(({ sha256 }) => ({ sha256 })),
});

function artifact(answer, { build, subject, title }) {
  const { report, key, model, target } = answer;
  const share = shareText(report);
  const python = subject && clientLines(subject, { ...build, target }, key);
  return [
    share && h("p", {}, h("strong", {}, share)),
    h(
      "p",
      {},
      h("code", {}, model),
      ` for ${target}: ${sizeOf(answer)}, ${partsOf(report)}. Key `,
      h("code", {}, short(key)),
      ".",
    ),
    h("p", { class: "dim" }, proofText(report.proof), reservations([report])),
    report.quantisation && h("p", { class: "dim" }, quantisationText(report.quantisation)),
    report.cut_to_fit && h("p", { class: "dim" }, report.cut_to_fit),
    report.repairs.length > 0 && repairList(report.repairs),
    artifactTaking(answer, { model, title, python }, link("artifacts", key, "See the artifact")),
  ];
}

function bundle(answer, { build, subject, title, isOwnPage }) {
  const { key, target, files, models, failed, excluded } = answer;
  const model = ([path, { key, report }]) =>
    h(
      "li",
      {},
      link("artifacts", key, path),
      `: ${shareText(report) ?? ""} ${partsOf(report)}. `,
      h(
        "span",
        { class: "dim" },
        proofText(report.proof),
        report.quantisation && ` ${quantisationText(report.quantisation)}`,
      ),
    );
  const python = subject && clientLines(subject, { ...build, target }, key);
  return [
    h(
      "p",
      {},
      `A bundle for ${target}: ${count(files.length, "file")}, ${sizeOf(answer)}. Key `,
      h("code", {}, short(key)),
      ".",
    ),
    h("ul", { "aria-label": "Models" }, Object.entries(models).map(model)),
    h("p", {}, reservations(Object.values(models).map(({ report }) => report))),
    Object.entries(failed).map(([path, { detail }]) => problemText(`${path} stays as it is. ${detail}`)),
    excluded.length > 0 && h("p", { class: "dim" }, `Carried over, and not compiled: ${some(excluded)}.`),
    bundleTaking(
      answer,
      title ?? subject?.name ?? "bundle",
      python,
      !isOwnPage && link("bundles", key, "See the bundle"),
    ),
  ];
}

/** Resolves to the result as the server has it now, or to its `fault`. */
async function lookAt({ kind, key, model, files }) {
  try {
    const now = await get(`/v1/${kind}s/${key}`);
    if (now.disproved) return { fault: "disproved", cause: now.disproofs.at(-1).detail };
    // A bundle that is being compiled again answers with its job.
    if (!now.files) return null;
    const isSame =
      kind === "bundle" || now.files[0].sha256 === files[0].sha256 || now.embedded?.sha256 === files[0].sha256;
    return isSame ? { answer: { ...now, kind, model } } : { fault: "replaced" };
  } catch (error) {
    if (error.status === 404 || error.status === 410) return { fault: error.status === 404 ? "gone" : "disproved" };
    throw error;
  }
}

/**
 * Shows a result, or the one that a mark stands for, and says so when that is disproved or deleted.
 * `context` has the `title` that it goes by, and where they are known, its `build` and the `subject` that was chosen.
 */
export function liveResult(first, context) {
  const element = h("div", { class: "stack" });
  const { kind, key } = first;
  // It is drawn again only for another fault or other files, so that an opened snippet stays open.
  const show = ({ fault, cause, answer }) =>
    refresh(element, fault ?? (kind === "bundle" && answer.files[0].sha256), () =>
      fault
        ? [
            problemText(FAULTS[fault]),
            cause && h("p", { class: "dim" }, prose(cause)),
            h("p", {}, "Key ", fault === "gone" ? h("code", {}, short(key)) : link(`${kind}s`, key, short(key))),
          ]
        : { bundle, artifact }[kind](first.target && kind === "artifact" ? first : answer, context),
    );
  async function update() {
    const now = await lookAt(first);
    if (now) show(now);
    return now?.fault === "gone";
  }
  if (first.disproved) show({ fault: "disproved", cause: first.report.proof.reason });
  else if (first.target) show({ answer: first });
  update().catch(() => {}); // the poll shows what is wrong
  poll(context.signal, 3000, async () => element.isConnected && (await update()));
  return element;
}
