// Whether the service answers. One that hangs refuses nothing, so it is also asked for a sign of life.

const BEAT_SECONDS = 2;
const PATIENCE_SECONDS = 3;

const stalled = new Set();
let current = new AbortController();

/** The notice shows while any work is stalled. */
export function setStalled(work, isStalled) {
  stalled[isStalled ? "add" : "delete"](work);
  document.getElementById("offline").hidden = !stalled.size;
}

/** Aborted when the service is back after a silence. A read from before then may wait on a dead connection for ever. */
export const connectionSignal = () => current.signal;

async function beat() {
  if (!document.hidden) {
    const asking = fetch("healthz", { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_SECONDS * 1000) });
    const answered = await asking.then((response) => response.text().then(() => response.ok)).catch(() => false);
    if (answered && stalled.has(beat)) {
      current.abort(new TypeError("the connection is stale"));
      current = new AbortController();
    }
    setStalled(beat, !answered);
  }
  setTimeout(beat, BEAT_SECONDS * 1000);
}

setTimeout(beat, BEAT_SECONDS * 1000);
