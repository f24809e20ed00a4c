// Ways to take a result away: its downloads, and lines to copy.

import { download } from "./api.js";
import { action, h } from "./dom.js";
import { curlLines } from "./snippets.js";

function snippet(title, text) {
  const code = h("pre", { tabindex: 0, "aria-label": `${title} lines` }, text);
  async function copy(button) {
    getSelection().selectAllChildren(code);
    if (!navigator.clipboard) throw new Error("Without HTTPS a page may not copy. The lines are selected for you.");
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  }
  return h(
    "details",
    {},
    h("summary", {}, title),
    code,
    action("Copy", copy, { "aria-label": `Copy the ${title} lines` }),
  );
}

export function taking({ key, model, canEmbed = true, python }, ...more) {
  const tar = `/v1/artifacts/${key}/tar?${new URLSearchParams({ name: model })}`;
  const embedded = `/v1/artifacts/${key}/embedded/${encodeURIComponent(model)}`;
  const buttons = [
    action("Download", () => download(tar, `${model.slice(0, -5)}.tar`), { class: "primary" }),
    canEmbed && action("Download as one .onnx", () => download(embedded, model)),
  ];
  return h(
    "div",
    { class: "stack" },
    h("div", { class: "row" }, buttons, more),
    snippet("curl", curlLines(tar)),
    snippet("Python", python),
  );
}
