// For the lists that the stream does not carry.

import { complain } from "../../dialogs.js";
import { latestOnly, poll } from "../../timing.js";

const RELOAD_SECONDS = 2;

/**
 * Run `load(signal)` while `wanted()`, whenever the job has moved on since the last time, and at most every two seconds.
 * The function that comes back is to be called on each draw, so that a tab need not wait when it comes into view.
 */
export function reloader(feed, signal, wanted, load) {
  let loaded = null;
  let resting = true;
  const start = latestOnly(
    signal,
    (own) =>
      poll(RELOAD_SECONDS, own, async () => {
        const { state, attempt, progress } = feed.job;
        // A running job's files may arrive well after the step that they are of.
        const version = state === "running" ? NaN : [state, attempt, progress.step].join();
        resting = !wanted();
        if (resting || version === loaded) return;
        await load(own);
        loaded = version;
      }),
    complain,
  );
  return () => {
    if (!resting || !wanted()) return;
    resting = false;
    start();
  };
}
