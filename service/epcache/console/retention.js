// Pinning and deleting, which are the same for an artifact and a bundle.

import { get, request } from "./api.js";
import { action, h, refresh } from "./dom.js";

/** `kind` is "artifacts" or "bundles". Reading a row of a list is no use of the result. */
export const summaryOf = async (kind, key) =>
  (await get(`/v1/${kind}`, { search: key }))[kind].find((each) => each.key === key);

/** Returns what draws a summary's buttons. `question` says what deleting it would do. */
export const pinAndDelete = (kind, question) => (summary, afterPin, afterDelete) => {
  const path = `/v1/${kind}/${summary.key}`;
  async function pin() {
    await request(summary.pinned ? "DELETE" : "PUT", `${path}/pin`);
    await afterPin();
  }
  async function remove() {
    if (!confirm(await question(summary))) return;
    await request("DELETE", path);
    await afterDelete();
  }
  return [
    action(summary.pinned ? "Unpin" : "Pin", pin),
    !summary.pinned && action("Delete", remove, { class: "danger" }),
  ];
};

/** The badges and the buttons beside a page's title. */
export function titleControls({ signal, may }, kind, summary, badges, actions) {
  const controls = h("div", { class: "row" });
  const redraw = async () => refresh(controls, await summaryOf(kind, summary.key), draw);
  const leave = () => signal.aborted || location.replace(`#/${kind}`);
  const draw = (now) => [badges(now), may("admin") && actions(now, redraw, leave)];
  refresh(controls, summary, draw);
  return controls;
}
