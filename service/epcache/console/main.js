// Choose the page by the address, and ask for a token when the server wants one.

import { get, token } from "./api.js";
import { artifactPage } from "./artifact.js";
import { bundlePage } from "./bundle.js";
import { compilePage } from "./compile.js";
import { fill, h, heading, labelled, notify, poll, problemText, prose } from "./dom.js";
import { fleetPage } from "./fleet.js";
import { jobPage } from "./job.js";
import { artifactsPage, bundlesPage, deliveriesPage, jobsPage, modelsPage, workersPage } from "./lists.js";
import { modelPage } from "./model.js";

const SCOPES = ["read", "compile", "admin"];
const PAGES = new Map([
  ["", compilePage],
  ["artifacts", artifactsPage],
  ["artifacts/", artifactPage],
  ["bundles", bundlesPage],
  ["bundles/", bundlePage],
  ["jobs", jobsPage],
  ["jobs/", jobPage],
  ["models", modelsPage],
  ["models/", modelPage],
  ["fleet", fleetPage],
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
  sessionStorage.clear();
  location.reload(); // so that nothing of this namespace stays on the page
}

function signIn({ detail: error }) {
  if (visit.signal.aborted) return;
  visit.abort();
  const wasRefused = token.get();
  token.drop();
  caller = null;
  const field = h("input", { type: "password", required: true, autocomplete: "off" });
  function onsubmit(event) {
    event.preventDefault();
    token.set(field.value);
    location.reload();
  }
  const form = h(
    "form",
    { class: "card stack narrow", onsubmit },
    wasRefused && h("p", { class: "problem", role: "alert" }, prose(error.message)),
    labelled("Token", field),
    h("p", { class: "dim" }, h("code", {}, "epcache token create"), " makes one. It is kept until this tab is closed."),
    h("div", { class: "row" }, h("button", { class: "primary" }, "Sign in")),
  );
  fill(document.getElementById("caller"));
  present([heading("Sign in"), form], { focus: false });
  field.focus();
}

async function identify() {
  const showCaller = (text) =>
    fill(
      document.getElementById("caller"),
      token.get() && [h("span", { class: "dim" }, text), h("button", { onclick: signOut }, "Sign out")],
    );
  showCaller(""); // first, since the token may be of a scope that can read nothing
  const { namespace, scope } = await get("/v1/overview");
  showCaller(`${namespace}, ${scope}`);
  return { may: (needed) => SCOPES.indexOf(scope) >= SCOPES.indexOf(needed) };
}

async function route(event) {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [path, query] = location.hash.slice(2).split("?");
  const [name, ...rest] = path.split("/");
  const id = rest.join("/"); // a model's name can have slashes
  notify("");
  for (const each of document.querySelectorAll("nav a")) each.ariaCurrent = each.hash === `#/${name}` ? "page" : null;
  let content;
  try {
    const page = PAGES.get(id ? `${name}/` : name);
    if (!page) throw new Error("There is no such page.");
    caller ??= await identify();
    content = await page({ ...caller, signal, id: id && decodeURIComponent(id), query: new URLSearchParams(query) });
  } catch (error) {
    content = [heading("This cannot be shown"), problemText(error.message)];
    if (error.mayPass) poll(signal, 2000, () => route().then(() => true));
  }
  if (signal.aborted) return;
  present(content, { focus: Boolean(event) });
  scrollTo(0, history.state?.scroll ?? 0);
}

/** The first click may have changed what is under the pointer. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("a, button")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreSecondClick, { capture: true });
// A page is drawn after the browser would have put the scroll back, so each entry of the history keeps its own.
history.scrollRestoration = "manual";
addEventListener("click", () => history.replaceState({ ...history.state, scroll: scrollY }, ""), { capture: true });
addEventListener("unauthorized", signIn);
addEventListener("hashchange", route);
route();
