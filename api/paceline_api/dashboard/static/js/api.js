// The REST API. Addresses are relative, so that the page also works below a proxy's prefix.

import { h } from "./dom.js";
import { signOut, token } from "./session.js";

/** A refusal, or with status 0 no answer at all. `fields` has the `{field, message}` items of a 422. */
export class ApiError extends Error {
  constructor(status, body = "") {
    let problem = {};
    try {
      problem = JSON.parse(body);
    } catch {
      // A proxy's own error page.
    }
    super(problem?.detail ?? (status ? `the service answered with status ${status}` : "the service is not answering"));
    this.status = status;
    this.fields = problem?.errors ?? [];
  }

  get transient() {
    return this.status === 0 || this.status >= 500;
  }
}

const authorization = (bearer = token()) => ({ Authorization: `Bearer ${bearer}` });

function refusal(status, body) {
  if (status === 401) signOut("Your token is no longer valid. Sign in again.");
  return new ApiError(status, body);
}

/** `read` turns the response into the result. `as` is a token to try in place of the session's. */
export async function request(path, { query = {}, headers, as, read = readJson, ...options } = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value || value === 0));
  const address = `v1/${path}${search.size ? `?${search}` : ""}`;
  const unreachable = (error) => Promise.reject(error instanceof TypeError ? new ApiError(0) : error);
  const init = { ...options, cache: "no-store", headers: { ...headers, ...authorization(as) } };
  const response = await fetch(address, init).catch(unreachable);
  if (response.ok) return read(response).catch(unreachable);
  const body = await response.text();
  throw as ? new ApiError(response.status, body) : refusal(response.status, body);
}

const readJson = async (response) => parseJson(await response.text());

export function parseJson(text) {
  if (!/:\d{16,}[,}]/.test(text)) return text ? JSON.parse(text) : null;
  // A seed may have more digits than a Number holds, and a clone needs them all.
  return JSON.parse(text, (_, value, context) =>
    /^\d{16,}$/.test(context?.source ?? "") ? BigInt(context.source) : value,
  );
}

/** Every item of a list, or every one after `cursor`. */
export async function all(path, { cursor, signal } = {}) {
  const items = [];
  do {
    const page = await request(path, { query: { cursor }, signal });
    items.push(...page.items);
    cursor = page.next;
  } while (cursor);
  return items;
}

export function postSpec(text, { dryRun, key, signal }) {
  const headers = { "Content-Type": "application/yaml", ...(key && { "Idempotency-Key": key }) };
  const path = /^sweep\s*:/m.test(text) ? "sweeps" : "jobs";
  return request(path, { method: "POST", body: text, query: { dry_run: dryRun }, headers, signal });
}

/** By XMLHttpRequest, as fetch cannot tell how much has been sent. */
export function upload(path, form, { onProgress, signal }) {
  return new Promise((resolve, reject) => {
    const sending = new XMLHttpRequest();
    sending.open("POST", `v1/${path}`);
    sending.setRequestHeader("Authorization", authorization().Authorization);
    sending.upload.onprogress = (event) => onProgress(event.loaded, event.total);
    sending.onloadend = () => {
      if (signal.aborted) reject(signal.reason);
      else if (sending.status === 201) resolve(JSON.parse(sending.responseText));
      else reject(refusal(sending.status, sending.responseText));
    };
    signal.addEventListener("abort", () => sending.abort());
    sending.send(form);
  });
}

/** Hand a checkpoint's file or archive to the browser, which streams it to disk. */
export function download(path) {
  const fields = Object.entries({ path: `/v1/${path}`, token: token() });
  const form = h(
    "form",
    { method: "post", action: "download", hidden: true },
    fields.map(([name, value]) => h("input", { type: "hidden", name, value })),
  );
  document.body.append(form);
  form.submit();
  form.remove();
}

export const readBlob = (response) => response.blob();

export function saveBlob(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
