// Hit rate, time saved, space used and the queue.

import { get } from "./api.js";
import { h, poll, refresh } from "./dom.js";
import { count, duration, size } from "./format.js";

const tile = (name, value, note) =>
  h("div", {}, h("dt", {}, name), h("dd", {}, h("strong", {}, value), h("small", {}, note)));

function tiles(now) {
  const builds = now.hits + now.misses + now.joined;
  const limit = Math.min(now.namespace_quota ?? Infinity, now.max_store_size ?? Infinity);
  const quota = limit < Infinity ? `, limit ${size(limit)}` : "";
  return [
    tile("Hit rate", builds ? `${Math.round((100 * now.hits) / builds)}%` : "none yet", `of ${count(builds, "build")}`),
    tile("Compile time saved", duration(now.saved_seconds), `by ${count(now.hits, "hit")}`),
    tile("Space used", size(now.stored_bytes), count(now.artifacts, "artifact") + quota),
    tile("Jobs running", String(now.running_jobs), `${now.queued_jobs} waiting`),
  ];
}

export async function overview(signal) {
  const element = h("dl", { class: "tiles" });
  const update = async () => refresh(element, await get("/v1/overview"), tiles);
  await update();
  poll(signal, 3000, update);
  return element;
}
