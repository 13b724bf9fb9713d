// The REST API. Addresses are relative, so that the page also works below a proxy's prefix.

import { connectionSignal } from "./connection.js";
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
  if (!options.method) options.signal = AbortSignal.any([connectionSignal(), options.signal].filter(Boolean));
  const address = `v1/${path}${search.size ? `?${search}` : ""}`;
  const isOutage = (error) => error instanceof TypeError || options.signal?.reason instanceof TypeError;
  const unreachable = (error) => Promise.reject(isOutage(error) ? new ApiError(0) : error);
  const init = { ...options, cache: "no-store", headers: { ...headers, ...authorization(as) } };
  const response = await fetch(address, init).catch(unreachable);
  if (response.ok) return read(response).catch(unreachable);
  const body = await response.text().catch(unreachable);
  throw as ? new ApiError(response.status, body) : refusal(response.status, body);
}

export const send = (method, path, body) => request(path, { method, body: body && JSON.stringify(body) });

/** A path of these parts, which may be users' text. A browser resolves `.` and `..` itself, so they go as blanks. */
export const route = (...parts) => parts.map((part) => encodeURIComponent(/^\.{0,2}$/.test(part) ? " " : part)).join("/");

/** For `catch`, where a thing may have been deleted, or is no longer shared. */
export const unlessGone = (error) => (error.status === 404 ? null : Promise.reject(error));

const readJson = async (response) => parseJson(await response.text());

export function parseJson(text) {
  if (!/:\d{16,}[,}]/.test(text)) return text ? JSON.parse(text) : null;
  // A seed may have more digits than a Number holds, and a clone needs them all.
  return JSON.parse(text, (_, value, context) =>
    /^\d{16,}$/.test(context?.source ?? "") ? BigInt(context.source) : value,
  );
}

/** Every item of a list, or every one after `cursor`. */
export async function all(path, { cursor, query, signal } = {}) {
  const items = [];
  do {
    const page = await request(path, { query: { ...query, cursor }, signal });
    items.push(...page.items);
    cursor = page.next;
  } while (cursor);
  return items;
}

export function postSpec(path, text, { key, signal } = {}) {
  const headers = { "Content-Type": "application/yaml", ...(key && { "Idempotency-Key": key }) };
  return request(path, { method: "POST", body: text, headers, signal });
}

/**
 * By XMLHttpRequest, as fetch cannot tell how much has been sent. Once all of it has, `signal` no longer breaks it off:
 * the service may have stored it by then, and only its answer says what to delete.
 */
export function upload(path, form, { onProgress, signal }) {
  return new Promise((resolve, reject) => {
    const sending = new XMLHttpRequest();
    sending.open("POST", `v1/${path}`);
    sending.setRequestHeader("Authorization", authorization().Authorization);
    sending.upload.onprogress = (event) => onProgress(event.loaded, event.total);
    sending.onloadend = () => {
      if (sending.status === 201) resolve(JSON.parse(sending.responseText));
      else reject(signal.aborted ? signal.reason : refusal(sending.status, sending.responseText));
    };
    const abort = () => sending.abort();
    signal.addEventListener("abort", abort);
    sending.upload.onload = () => signal.removeEventListener("abort", abort);
    sending.send(form);
  });
}

let downloads = 0;

/**
 * Hand a checkpoint's file or archive to the browser, which streams it to disk. The form is posted into a hidden frame.
 * That loads a page only if there is no download, and `refused` is then told why.
 */
export function download(path, refused) {
  const frame = document.body.appendChild(h("iframe", { name: `download-${++downloads}`, hidden: true }));
  frame.onload = () => {
    if (frame.contentDocument?.URL === "about:blank") return;
    const answer = frame.contentDocument?.querySelector("pre")?.textContent;
    const status = answer?.match(/"status":(\d+)/)?.[1];
    frame.remove();
    refused(refusal(Number(status ?? 0), answer));
  };
  const fields = Object.entries({ path: `/v1/${path}`, token: token() });
  const form = h(
    "form",
    { method: "post", action: "download", target: frame.name, hidden: true },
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
