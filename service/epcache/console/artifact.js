// An artifact's page, and what can be done to one.

import { get, request } from "./api.js";
import { action, badge, facts, h, heading, refresh, section } from "./dom.js";
import { moment, short, size } from "./format.js";
import { readModel } from "./onnx.js";
import { graphPicture, memoryPicture, startPicture } from "./pictures.js";
import { proofScope, proofText, repairList } from "./proof.js";
import { runtimeLines } from "./snippets.js";
import { taking } from "./taking.js";

const DISPROVED = "These files were shown to be wrong, and are no longer served. Compile the model again to repair it.";
const PREDATES = "It predates the checks of this release, so a fault may have gone unseen. Compile the model again.";

export const titleOf = ({ title, key }) => title ?? short(key);

export const standing = ({ disproved, predates_checks: isOld }) => [
  disproved && badge("disproved"),
  isOld && badge("predates checks"),
];

export function artifactActions(artifact, afterPin, afterDelete) {
  const path = `/v1/artifacts/${artifact.key}`;
  async function pin() {
    await request(artifact.pinned ? "DELETE" : "PUT", `${path}/pin`);
    await afterPin();
  }
  async function remove() {
    if (!confirm(`Delete ${titleOf(artifact)} for ${artifact.target}? The next request for it compiles again.`)) return;
    await request("DELETE", path);
    await afterDelete();
  }
  return [
    action(artifact.pinned ? "Unpin" : "Pin", pin),
    !artifact.pinned && action("Delete", remove, { class: "danger" }),
  ];
}

async function graphOf({ key }) {
  // This page may not read from an object store.
  const response = await request("GET", `/v1/artifacts/${key}/separate/model.onnx?redirect=false`);
  return readModel(new File([await response.blob()], "The compiled model"));
}

export async function artifactPage({ signal, may, id }) {
  const manifest = await get(`/v1/artifacts/${encodeURIComponent(id)}`);
  const { key, report, disproved } = manifest;
  const listed = async () => (await get("/v1/artifacts", { search: key })).artifacts.find((each) => each.key === key);
  const [summary, graph] = await Promise.all([listed(), !disproved && graphOf(manifest)]);
  const controls = h("div", { class: "row" });
  const draw = (now) => [
    standing(now),
    now.pinned && badge("pinned"),
    may("admin") &&
      artifactActions(
        now,
        async () => refresh(controls, await listed(), draw),
        () => signal.aborted || location.replace("#/artifacts"),
      ),
  ];
  refresh(controls, summary, draw);
  const model = /^[^/\\,<>:"|?*]+\.onnx$/i.test(summary.title ?? "") ? summary.title : "model_ctx.onnx";
  const shapes = Object.entries(report.preparation.shapes_fixed).map(
    ([name, shape]) => `${name} [${shape.join(", ")}]`,
  );
  const proofs = [...new Set([report.proof, ...manifest.proofs].map(proofText))];
  const details = facts({
    Key: h("code", {}, key),
    Built: `${moment(manifest.created_at)}, on ${manifest.platform}, by the ${manifest.route} route`,
    "By the agent": manifest.built_by && `${manifest.built_by.name}, with the token ${manifest.built_by.token}`,
    Provider: `${manifest.provider} on the ${manifest.device.toUpperCase()}, in ${manifest.precision}`,
    "Built with": Object.entries(manifest.fingerprint).map(([name, value]) =>
      h("div", {}, h("span", { class: "dim" }, `${name} `), value),
    ),
    "Fixed shapes": shapes.join(", "),
    Files: manifest.files.map((file) => h("div", {}, h("code", {}, file.name), ` ${size(file.size)}`)),
    "As one file": manifest.embed_refusal?.[1],
  });
  return [
    h("div", { class: "row title" }, heading(titleOf(summary)), h("span", { class: "dim" }, manifest.target), controls),
    h(
      "section",
      { class: `card proof ${report.proof.verified}` },
      h("h2", {}, "What was proven"),
      disproved && h("p", { class: "problem" }, DISPROVED),
      manifest.predates_checks && h("p", { class: "problem" }, PREDATES),
      proofs.map((text) => h("p", {}, text)),
      proofScope(report.proof),
    ),
    report.repairs.length > 0 && section("What was repaired", repairList(report.repairs)),
    graph && section("What was compiled", graphPicture(manifest, graph)),
    h(
      "div",
      { class: "pair" },
      section("Memory over the compile", memoryPicture(manifest)),
      section("Start-up", startPicture(manifest)),
    ),
    !disproved &&
      section(
        "Use it",
        taking({ key, model, canEmbed: Boolean(manifest.embedded), python: runtimeLines(model, manifest) }),
      ),
    section("Details", details),
  ];
}
