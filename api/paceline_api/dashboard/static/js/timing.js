// Work that repeats or waits. All of it ends with the signal of the page that began it.

import { ApiError } from "./api.js";
import { setStalled } from "./connection.js";

/** Until `seconds` have passed, or one of the signals is aborted. */
export function sleep(seconds, ...signals) {
  const over = AbortSignal.any(signals);
  return new Promise((resolve) => {
    if (over.aborted) return resolve();
    over.onabort = resolve;
    setTimeout(resolve, seconds * 1000);
  });
}

function visible() {
  return (
    document.hidden && new Promise((shown) => document.addEventListener("visibilitychange", shown, { once: true }))
  );
}

/**
 * Run `work` now and then again every so many seconds, while the tab is in view, and through outages of the service.
 * It gets a function to call if it has been answered but goes on. Rejects with the first error that is not an outage.
 */
export async function poll(seconds, signal, work) {
  try {
    while (!signal.aborted) {
      try {
        await work(() => setStalled(work, false));
        setStalled(work, false);
      } catch (error) {
        if (!(error instanceof ApiError && error.transient)) throw error;
        setStalled(work, true);
      }
      await sleep(seconds, signal);
      if (!signal.aborted) await visible();
    }
  } catch (error) {
    if (!signal.aborted) throw error;
  } finally {
    setStalled(work, false);
  }
}

/** The result of `work`, which is tried again through an outage of the service. */
export async function persist(signal, work) {
  const done = new AbortController();
  let result;
  await poll(1, AbortSignal.any([signal, done.signal]), async () => {
    result = await work();
    done.abort();
  });
  signal.throwIfAborted();
  return result;
}

/** A function that starts `work` after a delay, and aborts the signal of the run before. */
export function latestOnly(signal, work, failed) {
  let last;
  return async (delay = 0) => {
    last?.abort();
    last = new AbortController();
    const own = AbortSignal.any([signal, last.signal]);
    try {
      if (delay) await sleep(delay, own);
      if (!own.aborted) await work(own);
    } catch (error) {
      if (!own.aborted) failed(error);
    }
  };
}

/** A function that runs `work` soon, and at most once in so many seconds. */
export function throttled(seconds, signal, work) {
  let due = false;
  let ran = -Infinity;
  return async () => {
    if (due) return;
    due = true;
    await sleep(Math.max(0, seconds - (performance.now() - ran) / 1000), signal);
    due = false;
    if (!signal.aborted) work();
    ran = performance.now();
  };
}
