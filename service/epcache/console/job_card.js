// One job as it goes on, and then its results.

import { get, request } from "./api.js";
import { action, badge, h, link, poll, problemText, prose, refresh } from "./dom.js";
import { clockTime, duration, variant } from "./format.js";
import { liveResult } from "./results.js";

const PHASES = ["prepare", "compile", "prove", "publish"];
// These come only in some jobs, and take the place of the step that they belong to.
const WITHIN = { quantize: "prepare", screen: "compile", search: "prove", scale: "prove" };
const WAITING = { wait: "waiting", agent: "waiting for an agent", no_worker: "no worker is left" };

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

export function showRetried({ job, results, bundles, delivery }) {
  if (delivery) location.hash = `#/deliveries?${new URLSearchParams({ search: delivery.model ?? "" })}`;
  else if (job) location.hash = `#/jobs/${job.id}`;
  else location.hash = bundles.length ? `#/bundles/${bundles[0]}` : `#/artifacts/${results[0].key}`;
}

function title(target, { build, subject, at }, status, ...more) {
  const what = [subject && h("code", {}, subject.name), h("span", { class: "dim" }, variant(build))];
  const when = at && h("time", { class: "dim", datetime: new Date(at).toISOString() }, clockTime(at));
  return h(
    "div",
    { class: "row" },
    h("h2", {}, target),
    h("span", { role: "status" }, badge(status)),
    what,
    more,
    when,
  );
}

/** A result that needed no job, or its mark. `entry` has the `build`, the `subject`, and the time `at` which it was asked for. */
export function cachedCard(answer, entry) {
  return h("section", { class: "card stack" }, title(entry.build.target, entry, "cached"), liveResult(answer, entry));
}

function phases({ phase }) {
  const at = PHASES.indexOf(WITHIN[phase] ?? phase);
  const item = (name, n) =>
    h("li", { class: n < at && "done", "aria-current": n === at && "step" }, n === at ? phase : name);
  return h("ol", { class: "phases" }, PHASES.map(item));
}

/** A bundle's job as its folder fared. That can be usable although a model failed. */
async function withBundle(job, key) {
  try {
    const ready = await get(`/v1/bundles/${key}`, { job: job.id });
    if (!ready.files) return { ...job, results: [] }; // another job has taken it over
    return { ...job, status: job.problem ? "partly built" : job.status, problem: null, results: [ready] };
  } catch (error) {
    if (error.mayPass && !job.problem) throw error;
    return {
      ...job,
      results: [],
      problem: job.status === "cancelled" ? job.problem : { detail: error.message, code: error.code },
    };
  }
}

/**
 * `build`, `subject` and `at` are as for a cached result, where they are known. `bundle` is the key of a folder's bundle.
 * `onUpdate` is awaited with each look at the job. With `onRetry`, the card itself goes on to the new job.
 * `advise(detail)` gives what to show below a problem.
 */
export function jobCard(
  first,
  { build, subject, at, bundle = first.bundles[0], signal, mayAct = true, onUpdate, onRetry, advise },
) {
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
      subject && link("jobs", job.id, "Log"),
    ];
    const context = { build: build ?? order.builds[0], subject, at, signal, title: subject ? null : job.title };
    const made = job.results.map((answer) => liveResult(answer, context));
    return [
      title(targetsOf(job), context, statusOf(job), clock, controls),
      isActive(job) && phases(job),
      problem && [problemText(`${problem.detail} (${problem.code})`), advise?.(problem.detail)],
      mayAct &&
        job.retryable &&
        h(
          "div",
          { class: "row" },
          action("Retry", () => again(job)),
        ),
      job.no_retry && h("p", { class: "dim" }, "It cannot be retried. ", prose(job.no_retry)),
      made,
    ];
  }

  function update(job) {
    refresh(card, job, draw);
    clock.textContent = elapsed(job);
  }

  function follow(job) {
    update(bundle ? { ...job, results: [], problem: null, retryable: false } : job);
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
