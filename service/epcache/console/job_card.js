// One job as it goes on, and then its results.

import { get, request } from "./api.js";
import { action, badge, h, link, poll, problemText, refresh } from "./dom.js";
import { duration, variant } from "./format.js";
import { result } from "./results.js";

const PHASES = ["prepare", "compile", "prove", "publish"];
// These come only in some jobs, and take the place of the step that they belong to.
const WITHIN = { quantize: "prepare", screen: "compile", search: "prove", scale: "prove" };
const WAITING = { wait: "waiting", agent: "waiting for an agent", no_worker: "no worker is left" };
const CACHE = { miss: "compiled", joined: "compiled", hit: "cached" };

export const isActive = (job) => !job.finished_at;
export const targetsOf = (job) => [...new Set(job.order.builds.map(({ target }) => target))].join(", ");
export const statusOf = (job) => WAITING[job.phase] ?? job.status;

export function elapsed(job) {
  const end = job.finished_at ? new Date(job.finished_at) : new Date();
  return job.started_at ? duration(Math.max(end - new Date(job.started_at), 0) / 1000) : "";
}

export const cancel = (job) => request("POST", `${job.url}/cancel`);

/** Resolves to the new `job`, to the `results` if they have come meanwhile, or to the `delivery` of a hook's job. */
export const retry = async (job) => (await request("POST", `${job.url}/retry`)).json();

export function showRetried({ job, results, delivery }) {
  if (delivery) location.hash = `#/deliveries?${new URLSearchParams({ search: delivery.model ?? "" })}`;
  else location.hash = job ? `#/jobs/${job.id}` : `#/artifacts/${results[0].key}`;
}

function title(target, build, source, status, ...more) {
  const what = [source && h("code", {}, source), h("span", { class: "dim" }, variant(build))];
  return h("div", { class: "row" }, h("h2", {}, target), h("span", { role: "status" }, badge(status)), what, more);
}

export function resultCard(answer, build, source) {
  return h(
    "section",
    { class: "card stack" },
    title(answer.target, build, source, CACHE[answer.cache]),
    result(answer, build, source),
  );
}

function phases({ phase }) {
  const at = PHASES.indexOf(WITHIN[phase] ?? phase);
  const item = (name, n) =>
    h("li", { class: n < at && "done", "aria-current": n === at && "step" }, n === at ? phase : name);
  return h("ol", { class: "phases" }, PHASES.map(item));
}

/** A bundle's job as its folder fared. That can be usable although a model failed. */
async function withBundle(job, bundle) {
  try {
    return { ...job, status: "succeeded", problem: null, ready: await get(bundle.url) };
  } catch (error) {
    if (error.mayPass && !job.problem) throw error;
    return { ...job, results: [], retryable: false, problem: { detail: error.message, code: error.code } };
  }
}

/**
 * `source` is the model's path, where it is known, and `bundle` has the `url` and the `choice` of a folder's job.
 * `onUpdate` is awaited with each look at the job. With `onRetry`, the card itself goes on to the new job.
 * `advise(detail)` gives what to show below a problem.
 */
export function jobCard(first, { source, bundle, signal, mayAct = true, onUpdate, onRetry, advise } = {}) {
  const card = h("section", { class: "card stack" });
  const clock = h("span", { class: "dim" });

  async function again(job) {
    const retried = await retry(job);
    if (!onRetry || !retried.job) return showRetried(retried);
    onRetry(retried.job);
    follow(retried.job);
  }

  function draw(job) {
    const { order, problem } = job;
    // Retry is never where Cancel was.
    const controls = [
      mayAct && isActive(job) && action("Cancel", () => cancel(job)),
      source && link("jobs", job.id, "Log"),
    ];
    const made = job.ready
      ? result(job.ready, bundle.choice, source)
      : job.results.map((answer, n) => result(answer, order.builds[n], source));
    return [
      title(targetsOf(job), order.builds[0], source, statusOf(job), clock, controls),
      isActive(job) && phases(job),
      problem && [problemText(`${problem.detail} (${problem.code})`), advise?.(problem.detail)],
      mayAct &&
        job.retryable &&
        h(
          "div",
          { class: "row" },
          action("Retry", () => again(job)),
        ),
      made,
    ];
  }

  function update(job) {
    refresh(card, job, draw);
    clock.textContent = elapsed(job);
  }

  function follow(job) {
    update(bundle ? { ...job, results: [], retryable: false } : job);
    if (!isActive(job) && !bundle) return;
    poll(signal, 400, async () => {
      const now = await get(job.url);
      await onUpdate?.(now);
      update(bundle && !isActive(now) ? await withBundle(now, bundle) : now);
      return !isActive(now);
    });
  }

  follow(first);
  return card;
}
