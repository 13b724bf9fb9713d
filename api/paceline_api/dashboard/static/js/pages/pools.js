// A pool's card on the page of workers.

import { h } from "../dom.js";
import { count, moment, plural, sentence, sizes } from "../format.js";
import * as ui from "../widgets.js";

const MAX_LISTED = 10;
const TONES = { ready: "succeeded", failing: "failed", silent: "paused" };

const label = ([name, value]) => h("span.label", `${name}=${value}`);

export const workerLabels = (labels) => h("div.labels", Object.entries(labels).map(label));

export function poolCard(pool) {
  const about = [pool.backend, `each worker has ${[plural(pool.devices, "device"), ...sizes(pool)].join(", ")}`];
  const coming = pool.pilots.filter((pilot) => ["pending", "starting"].includes(pilot.state));
  const numbers = `${count(pool.workers)} running, ${count(pool.pending)} pending, at most ${count(pool.max_workers)}`;
  const silence = `Last heard from ${moment(pool.seen_at)}. `;
  return h(
    "section.card.padded.stack",
    { "data-key": `pool ${pool.name}`, "aria-label": `Pool ${pool.name}` },
    h(
      "div",
      h("div.heading", h("div.title", h("h2", pool.name), ui.badge(pool.state, TONES[pool.state])), h("span", numbers)),
      h("p.muted", about.join(" · ")),
      workerLabels(pool.labels),
    ),
    pool.state === "silent" && ui.notice("warn", h("b", silence), "It starts no workers until its process runs again."),
    pool.fault && ui.notice("bad", h("b", "It gets no workers. "), h("span.text", sentence(pool.fault))),
    coming.length > 0 &&
      h(
        "ul.devices.pilots",
        { "aria-label": "Pending workers" },
        coming.slice(0, MAX_LISTED).map(pilotItem),
        coming.length > MAX_LISTED && h("li", h("span.muted", `and ${count(coming.length - MAX_LISTED)} more`)),
      ),
  );
}

const pilotItem = ({ id, state, detail, since }) =>
  h("li", h("small", id, " · ", ui.when(since)), h("span.text", sentence(state), detail && `: ${detail}`));
