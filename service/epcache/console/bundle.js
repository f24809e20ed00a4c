// A bundle's page, and what can be done to one.

import { get } from "./api.js";
import { badge, facts, h, heading, link, problemText, section, table } from "./dom.js";
import { count, moment, short, size } from "./format.js";
import { conversationSection } from "./agreement.js";
import { liveResult } from "./results.js";
import { pinAndDelete, summaryOf, titleControls } from "./retention.js";

const MAX_FILES_SHOWN = 200;

export const bundleStanding = ({ disproved, failed, pinned }) => [
  disproved && badge("disproved"),
  failed.length > 0 && badge("partly built"),
  pinned && badge("pinned"),
];

export const bundleActions = pinAndDelete("bundles", ({ artifacts, title, target, key }) => {
  const along = `Its ${count(artifacts.length, "artifact")} will go too, unless pinned or in another bundle.`;
  return `Delete the bundle ${title} (${target}; ${short(key)})? ${along}`;
});

function bucketTable([path, { graphs }]) {
  const columns = {
    Graph: ({ model }) => model,
    Takes: ({ sizes, least }) =>
      Object.entries(sizes).map(([dim, most]) => h("div", {}, `${dim} from ${least[dim]} to ${most}`)),
  };
  return section(
    `Buckets of ${path}`,
    table(`Buckets of ${path}`, graphs, columns),
    h("p", { class: "dim" }, "The first graph that takes an input runs it, padded. The source runs any other."),
  );
}

function contents(bundle) {
  const files = bundle.files
    .slice(0, MAX_FILES_SHOWN)
    .map(({ name, size: bytes }) => h("li", {}, h("code", {}, name), size(bytes)));
  const more = bundle.files.length - files.length;
  const chat = Object.values(bundle.models).find(({ report }) => report.conversation);
  return [
    Object.entries(bundle.buckets).map(bucketTable),
    chat && conversationSection(chat.report.conversation),
    section(
      "Files",
      h(
        "ul",
        { class: "files", tabindex: 0, "aria-label": "Files" },
        files,
        more > 0 && h("li", {}, `and ${more} more`),
      ),
    ),
  ];
}

export async function bundlePage({ signal, may, id: key, query }) {
  const summary = await summaryOf("bundles", key);
  if (!summary) throw new Error("There is no such bundle. It may have been evicted or deleted.");
  const controls = titleControls({ signal, may }, "bundles", summary, bundleStanding, bundleActions);
  const body = await get(`/v1/bundles/${key}`).then(
    (bundle) => [
      h(
        "section",
        { class: "card" },
        liveResult(bundle, { title: query.get("of") ?? summary.title, signal, isOwnPage: true }),
      ),
      contents(bundle),
    ],
    (error) => (error.mayPass ? Promise.reject(error) : h("section", { class: "card" }, problemText(error.message))),
  );
  const details = facts({
    Key: h("code", {}, key),
    "Last used": moment(summary.used_at),
    Artifacts: h(
      "div",
      { class: "row" },
      summary.artifacts.map((each) => link("artifacts", each, short(each))),
    ),
  });
  return [
    h("div", { class: "row title" }, heading(summary.title), h("span", { class: "dim" }, summary.target), controls),
    body,
    section("Details", details),
  ];
}
