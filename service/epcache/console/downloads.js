// Ways to take a result away: its downloads, and lines to copy.

import { download, get } from "./api.js";
import { action, h } from "./dom.js";
import { fileStem } from "./format.js";
import { curlLines, runtimeLines } from "./snippets.js";

/** `lines` is the text, or a promise of it. */
function snippet(title, lines) {
  const code = h("pre", { tabindex: 0, "aria-label": `${title} lines` });
  Promise.resolve(lines).then(
    (text) => (code.textContent = text),
    (error) => (code.textContent = `# ${error.message} Open this page again.`),
  );
  async function copy(button) {
    getSelection().selectAllChildren(code);
    if (!navigator.clipboard) throw new Error("Without HTTPS a page may not copy. The lines are selected for you.");
    await navigator.clipboard.writeText(await lines);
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

/** A name that no other target or shape of the model downloads under, and that any system allows. */
const nameOf = (title, { target, key }) => `${fileStem(title)}-${target}-${key.slice(0, 8)}`;

function taking(name, tar, python, ...more) {
  // Without a token the browser follows a link, and takes the server's word for the name.
  const named = `${tar}${tar.includes("?") ? "&" : "?"}${new URLSearchParams({ save_as: `${name}.tar` })}`;
  const save = action("Download", () => download(named, `${name}.tar`), { class: "primary" });
  return h(
    "div",
    { class: "stack" },
    h("div", { class: "row" }, save, more),
    snippet("curl", curlLines(tar, name)),
    python && snippet("Python", python),
  );
}

/** `built` is a result or a manifest. Without `python`, the lines open what was downloaded. */
export function artifactTaking(built, { model, title, python, canEmbed = true }, ...more) {
  const name = nameOf(title ?? model, built);
  const tar = `/v1/artifacts/${built.key}/tar?${new URLSearchParams({ name: model })}`;
  const embedded = `/v1/artifacts/${built.key}/embedded/${encodeURIComponent(`${name}.onnx`)}`;
  const asOneFile = canEmbed && action("Download as one .onnx", () => download(embedded, `${name}.onnx`));
  const lines = python || get("/v1/vendors").then(({ vendors }) => runtimeLines(name, model, built, vendors));
  return taking(name, tar, lines, asOneFile, more);
}

export const bundleTaking = (bundle, title, python, ...more) => taking(nameOf(title, bundle), bundle.tar, python, more);
