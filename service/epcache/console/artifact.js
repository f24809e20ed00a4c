// An artifact's page, and what can be done to one.

import { get, request } from "./api.js";
import { conversationSection, quantisationSection } from "./agreement.js";
import { action, badge, facts, h, heading, link, problemText, section } from "./dom.js";
import { flowPicture, shareText } from "./flow.js";
import { count, moment, short, size, some, variant } from "./format.js";
import { latencyPicture, memoryPicture, startPicture } from "./pictures.js";
import {
  deviceGap,
  failedProofs,
  proofScope,
  proofText,
  reinstatementList,
  repairList,
  selfTestText,
} from "./proof.js";
import { pinAndDelete, summaryOf, titleControls } from "./retention.js";
import { artifactTaking } from "./downloads.js";

const DISPROVED = "These files were shown to be wrong, and are no longer served. Compile the model again to repair it.";
const PREDATES = "It predates the checks of this release, so a fault may have gone unseen. Compile the model again.";

export const titleOf = ({ title, key }) => title ?? short(key);

export const standing = ({ disproved, predates_checks: isOld }) => [
  disproved && badge("disproved"),
  isOld && badge("predates checks"),
];

async function reinstate(key) {
  if (!confirm("Serve these files again, although a proof has shown them to be wrong? Your name is recorded.")) return;
  await request("POST", `/v1/artifacts/${key}/reinstate`);
  dispatchEvent(new Event("hashchange")); // draws the whole page again
}

export const artifactActions = pinAndDelete("artifacts", async (artifact) => {
  const which = [artifact.target, variant(artifact.spec), short(artifact.key)].filter(Boolean).join("; ");
  // The page may be old.
  const { bundles, bundle_titles: titles } = (await summaryOf("artifacts", artifact.key)) ?? artifact;
  const named = bundles.map((key, n) => `${titles[n]} (${short(key)})`);
  const along = named.length ? ` That also deletes ${count(named.length, "bundle")}: ${some(named)}.` : "";
  return `Delete ${titleOf(artifact)} (${which})?${along} The next request for it compiles again.`;
});

export async function artifactPage({ signal, may, id, query }) {
  const manifest = await get(`/v1/artifacts/${encodeURIComponent(id)}`);
  const { key, report, disproved } = manifest;
  const summary = await summaryOf("artifacts", key);
  const badges = (now) => [standing(now), now.pinned && badge("pinned")];
  const controls = titleControls({ signal, may }, "artifacts", summary, badges, artifactActions);
  const model = /^[^/\\,<>:"|?*]+\.onnx$/i.test(summary.title ?? "") ? summary.title : "model_ctx.onnx";
  const shapes = Object.entries(report.preparation.shapes_fixed).map(
    ([name, shape]) => `${name} [${shape.join(", ")}]`,
  );
  const proofs = [...new Set([report.proof, ...manifest.proofs].map(proofText))];
  const which = [manifest.target, variant(summary.spec)].filter(Boolean).join(", ");
  const share = shareText(report);
  const details = facts({
    Key: h("code", {}, key),
    Built: `${moment(manifest.created_at)}, on ${manifest.platform}, by the ${manifest.route} route`,
    "By the agent": manifest.built_by && `${manifest.built_by.name}, with the token ${manifest.built_by.token}`,
    "Part of":
      summary.bundles.length > 0 &&
      summary.bundles.map((each, n) => h("div", {}, link("bundles", each, summary.bundle_titles[n]))),
    Provider: `${manifest.provider} on the ${manifest.device.toUpperCase()}, in ${manifest.precision}`,
    "Built with": Object.entries(manifest.fingerprint).map(([name, value]) =>
      h("div", {}, h("span", { class: "dim" }, `${name} `), value),
    ),
    "Fixed shapes": shapes.join(", "),
    Files: manifest.files.map((file) => h("div", {}, h("code", {}, file.name), ` ${size(file.size)}`)),
    "Cut to fit": report.cut_to_fit,
    "As one file": manifest.embed_refusal?.[1],
  });
  return [
    h("div", { class: "row title" }, heading(titleOf(summary)), h("span", { class: "dim" }, which), controls),
    share && h("p", {}, h("strong", {}, share)),
    h(
      "section",
      { class: `card proof ${disproved ? "disproved" : report.proof.verified}` },
      h("h2", {}, "What was proven"),
      disproved && problemText(DISPROVED),
      disproved &&
        may("admin") &&
        h(
          "p",
          {},
          action("Reinstate", () => reinstate(key), { class: "danger" }),
        ),
      manifest.predates_checks && problemText(PREDATES),
      proofs.map((text) => h("p", {}, text)),
      !disproved && deviceGap(manifest),
      !disproved && h("p", {}, selfTestText(manifest)),
      proofScope(report.proof),
    ),
    manifest.disproofs.length > 0 && section("Proofs that failed", failedProofs(manifest)),
    manifest.reinstatements.length > 0 && section("Reinstated", reinstatementList(manifest)),
    report.repairs.length > 0 && section("What was repaired", repairList(report.repairs)),
    report.quantisation && quantisationSection(report.quantisation),
    report.conversation && conversationSection(report.conversation),
    section("What was compiled", flowPicture(manifest)),
    section("Memory over the compile", memoryPicture(manifest)),
    h(
      "div",
      { class: "pair" },
      section("Start-up", startPicture(manifest)),
      section("Latency", latencyPicture(manifest)),
    ),
    !disproved &&
      section(
        "Use it",
        artifactTaking(manifest, {
          model,
          title: query.get("of") ?? summary.title,
          canEmbed: Boolean(manifest.embedded),
        }),
      ),
    section("Details", details),
  ];
}
