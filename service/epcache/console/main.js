// Choose the page by the address, and ask for a token when the server wants one.

import { get, token } from "./api.js";
import { artifactPage } from "./artifact.js";
import { compilePage } from "./compile.js";
import { fill, h, heading, notify, poll } from "./dom.js";
import { jobPage } from "./job.js";
import { artifactsPage, deliveriesPage, jobsPage, modelsPage, workersPage } from "./lists.js";

const SCOPES = ["read", "compile", "admin"];
const PAGES = new Map([
  ["", compilePage],
  ["artifacts", artifactsPage],
  ["artifacts/", artifactPage],
  ["jobs", jobsPage],
  ["jobs/", jobPage],
  ["models", modelsPage],
  ["workers", workersPage],
  ["deliveries", deliveriesPage],
]);
const main = document.querySelector("main");
let visit = new AbortController();
let caller = null;

function present(content, { focus }) {
  fill(main, content);
  const title = main.querySelector("h1");
  document.title = `${title.textContent} · epcache`;
  if (focus) title.focus();
}

function signOut() {
  token.drop();
  location.reload(); // so that nothing of this namespace stays on the page
}

function signIn({ detail: error }) {
  if (visit.signal.aborted) return;
  visit.abort();
  const wasRefused = token.get();
  token.drop();
  caller = null;
  const field = h("input", { type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  function onsubmit(event) {
    event.preventDefault();
    token.set(field.value.trim());
    location.reload();
  }
  const form = h(
    "form",
    { class: "card stack narrow", onsubmit },
    wasRefused && h("p", { class: "problem", role: "alert" }, error.message),
    h("label", { class: "field" }, h("span", {}, "Token"), field),
    h("p", { class: "dim" }, h("code", {}, "epcache token create"), " makes one. It is kept until this tab is closed."),
    h("div", { class: "row" }, h("button", { class: "primary" }, "Sign in")),
  );
  fill(document.getElementById("caller"));
  present([heading("Sign in"), form], { focus: false });
  field.focus();
}

async function identify() {
  const { namespace, scope } = await get("/v1/overview");
  const who = token.get() && [
    h("span", { class: "dim" }, `${namespace}, ${scope}`),
    h("button", { onclick: signOut }, "Sign out"),
  ];
  fill(document.getElementById("caller"), who);
  return { may: (needed) => SCOPES.indexOf(scope) >= SCOPES.indexOf(needed) };
}

async function route(event) {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [path, query] = location.hash.slice(2).split("?");
  const [name, id] = path.split("/");
  notify("");
  for (const each of document.querySelectorAll("nav a")) each.ariaCurrent = each.hash === `#/${name}` ? "page" : null;
  let content;
  try {
    const page = PAGES.get(id ? `${name}/` : name);
    if (!page) throw new Error("There is no such page.");
    caller ??= await identify();
    content = await page({ ...caller, signal, id, search: new URLSearchParams(query).get("search") ?? "" });
  } catch (error) {
    content = [heading("This cannot be shown"), h("p", { class: "problem" }, error.message)];
    if (error.mayPass) poll(signal, 2000, () => route().then(() => true));
  }
  if (!signal.aborted) present(content, { focus: Boolean(event) });
}

addEventListener("unauthorized", signIn);
addEventListener("hashchange", route);
route();
