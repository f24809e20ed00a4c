// A job's page.

import { get, request } from "./api.js";
import { facts, h, heading, section } from "./dom.js";
import { moment, short } from "./format.js";
import { jobCard } from "./job_card.js";

export async function jobPage({ signal, may, id }) {
  const job = await get(`/v1/jobs/${encodeURIComponent(id)}`);
  const log = h("pre", { class: "log", tabindex: 0, "aria-label": "Log" });

  async function readLog() {
    const text = (await (await request("GET", `${job.url}/log`)).text()) || "Nothing yet.";
    if (text === log.textContent) return;
    const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    log.textContent = text;
    if (follows) log.scrollTop = log.scrollHeight;
  }

  await readLog();
  return [
    heading(job.title ?? `Job ${short(job.id)}`),
    facts({ Job: h("code", {}, job.id), Submitted: moment(job.created_at) }),
    jobCard(job, { signal, mayAct: may("compile"), onUpdate: readLog }),
    section("Log", log),
  ];
}
