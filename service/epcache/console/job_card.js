// One job as it goes on, and then its results.

import { get, request, submit } from "./api.js";
import { action, badge, h, link, poll, refresh } from "./dom.js";
import { count, duration, fixedShapes, size } from "./format.js";
import { proofText, repairList } from "./proof.js";
import { sessionLines } from "./snippets.js";
import { taking } from "./taking.js";

const PHASES = ["prepare", "compile", "prove", "publish"];
// These come only in some jobs, and take the place of the step that they belong to.
const WITHIN = { screen: "compile", search: "prove" };
const WAITING = { wait: "waiting", agent: "waiting for an agent", no_worker: "no worker is left" };
const CACHE = { miss: "compiled", joined: "compiled", hit: "cached" };

export const isActive = (job) => !job.finished_at;
export const targetsOf = (job) => [...new Set(job.order.builds.map(({ target }) => target))].join(", ");
export const canRetry = (job) => Boolean(job.problem);

export function elapsed(job) {
  const end = job.finished_at ? new Date(job.finished_at) : new Date();
  return job.started_at ? duration(Math.max(end - new Date(job.started_at), 0) / 1000) : "";
}

export const cancel = (job) => request("POST", `${job.url}/cancel`);

/** Resolves to the new job, or to the results if they have come meanwhile. */
export async function retry(job) {
  try {
    return await submit(job.order);
  } catch (error) {
    if (error.code !== "missing_uploads") throw error;
    throw new Error("Its files are gone: send the model again. The setting keep_failed_hours keeps them for a retry.");
  }
}

export function show(reply) {
  location.hash = reply.id ? `#/jobs/${reply.id}` : `#/artifacts/${reply.results[0].key}`;
}

function result(answer, build, source) {
  const { report, key, model } = answer;
  const bytes = answer.files.reduce((sum, file) => sum + file.size, 0);
  const parts = `${count(report.partitions, "partition")}, ${count(report.nodes_on_cpu, "node")} on the CPU`;
  const python = sessionLines(source, { ...build, target: answer.target });
  return [
    h("p", {}, h("code", {}, model), ` for ${answer.target}: ${size(bytes)}, ${parts}.`),
    h("p", { class: "dim" }, proofText(report.proof)),
    report.repairs.length > 0 && repairList(report.repairs),
    !answer.disproved && taking({ key, model, python }, link("artifacts", key, "See the artifact")),
  ];
}

function title(target, build, source, status, ...more) {
  const what = [source && h("code", {}, source), h("span", { class: "dim" }, fixedShapes(build))];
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

/** `source` is the model's file name, where it is known. `onUpdate` is awaited with each look at the job. */
export function jobCard(first, { source, signal, mayAct = true, onUpdate } = {}) {
  const card = h("section", { class: "card stack" });
  const clock = h("span", { class: "dim" });

  function draw(job) {
    const { builds } = job.order;
    const again = async () => {
      const reply = await retry(job);
      if (source && reply.id) card.replaceWith(jobCard(reply, { source }));
      else show(reply);
    };
    const named = job.title?.includes(":") && !job.title.endsWith(".onnx") ? job.title : null;
    const sourceOf = (build) => source ?? named ?? (Object.keys(build.files).length ? "model.onnx" : build.model);
    const controls = [
      mayAct && isActive(job) && action("Cancel", () => cancel(job)),
      mayAct && canRetry(job) && action("Retry", again),
      source && link("jobs", job.id, "Log"),
    ];
    return [
      title(targetsOf(job), builds[0], source, WAITING[job.phase] ?? job.status, clock, controls),
      isActive(job) && phases(job),
      job.problem && h("p", { class: "problem" }, `${job.problem.detail} (${job.problem.code})`),
      job.results.map((answer, n) => result(answer, builds[n], sourceOf(builds[n]))),
    ];
  }

  function update(job) {
    refresh(card, job, draw);
    clock.textContent = elapsed(job);
    return !isActive(job);
  }

  async function look() {
    const job = await get(first.url);
    await onUpdate?.(job);
    return update(job);
  }

  if (!update(first)) poll(signal, 400, look);
  return card;
}
