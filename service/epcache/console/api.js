// The HTTP API. The token stays in this tab's session storage, and is never put into an address.

import { markStale } from "./dom.js";

const STORED = "epcache-token";
const LATE_MILLISECONDS = 5000;
const LIMIT_MILLISECONDS = 120_000;
const OF_PROXIES = {
  413: "A proxy before epcache refuses a file of this size. Lift its limit (nginx: client_max_body_size 0).",
  502: "A proxy cannot reach epcache. Check that the server runs.",
  504: "A proxy gave up waiting for epcache. Try again, or raise its limit (nginx: proxy_read_timeout).",
};
const unreachable = () => Object.assign(new Error("The server cannot be reached."), { mayPass: true });

export const token = {
  get: () => sessionStorage.getItem(STORED),
  /** People copy it with the rest of its header or its variable. */
  set: (pasted) => sessionStorage.setItem(STORED, pasted.match(/epc_\w+/)?.[0] ?? encodeURIComponent(pasted.trim())),
  drop: () => sessionStorage.removeItem(STORED),
};

/** Beside the page, so that a proxy may serve both under a path. */
export const address = (path) => new URL(`.${path}`, location.href).href;

const credentials = () => (token.get() ? { Authorization: `Bearer ${token.get()}` } : {});

function refusal(status, text) {
  let problem = { detail: OF_PROXIES[status] ?? `The server answered ${status}.` };
  try {
    problem = { ...problem, ...JSON.parse(text) };
  } catch {
    // a proxy's own page
  }
  const mayPass = status >= 500 || status === 429;
  const error = Object.assign(new Error(problem.detail), {
    code: problem.code,
    missing: problem.missing,
    status,
    mayPass,
  });
  if (status === 401) dispatchEvent(new CustomEvent("unauthorized", { detail: error }));
  return error;
}

async function open(path, options) {
  const late = setTimeout(() => markStale(options, "The server does not answer."), LATE_MILLISECONDS);
  try {
    const response = await fetch(address(path), { ...options, headers: { ...options.headers, ...credentials() } });
    if (response.ok) return response;
    throw refusal(response.status, await response.text());
  } catch (error) {
    throw error.status ? error : unreachable();
  } finally {
    clearTimeout(late);
    markStale(options, null);
  }
}

export const request = (method, path, body, headers) =>
  open(path, { method, headers, body: body && JSON.stringify(body), signal: AbortSignal.timeout(LIMIT_MILLISECONDS) });

/** A list in `query` repeats its name. What is empty is left out. */
export async function get(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const given = String(new URLSearchParams(pairs.filter(([, value]) => value)));
  return (await request("GET", given ? `${path}?${given}` : path)).json();
}

/** Resolves to a job, or to the result if it is cached. A folder is listed under its `title`. */
export async function submit(path, body, title) {
  const headers = title && { "Epcache-Title": encodeURIComponent(title.toWellFormed()) };
  return (await request("POST", `${path}?wait=false`, body, headers)).json();
}

/** Resolves to the file's digest. `fetch` would tell nothing of an upload's progress. */
export function upload(name, file, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const sending = new XMLHttpRequest();
    sending.open("POST", address("/v1/uploads"));
    for (const header of Object.entries(credentials())) sending.setRequestHeader(...header);
    sending.upload.onprogress = (event) => onProgress(event.loaded);
    sending.onerror = () => reject(new Error(`The upload of ${name} was cut off.`));
    sending.onabort = () => reject(new Error("The upload was stopped."));
    sending.onload = () =>
      sending.status === 201
        ? resolve(JSON.parse(sending.responseText).sha256)
        : reject(refusal(sending.status, sending.responseText));
    signal.addEventListener("abort", () => sending.abort());
    sending.send(file);
  });
}

/** A link cannot carry a token, so with one the browser takes the whole file first. */
export async function download(path, name) {
  const response = await open(path, {}); // so that a refusal is shown, and not saved
  const href = token.get() ? URL.createObjectURL(await response.blob()) : address(path);
  if (!response.bodyUsed) await response.body.cancel();
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
