import { all, request } from "../api.js";
import { h, patch } from "../dom.js";
import { count, plural } from "../format.js";
import { poll } from "../timing.js";
import * as ui from "../widgets.js";

export function workersPage(root, { signal }) {
  const body = h("div.stack");
  const jobs = new Map();

  ui.setTitle("Workers");
  root.append(ui.heading("Workers"), body);
  return poll(2, signal, async () => {
    const workers = await all("workers", { signal });
    for (const { job_id: id } of workers.flatMap((worker) => worker.jobs)) {
      if (!jobs.has(id)) jobs.set(id, await request(`jobs/${id}`, { signal }));
    }
    patch(body, workers.length ? [totals(workers), workers.map((worker) => card(worker, jobs))] : nothing());
  });
}

function nothing() {
  const advice = ["Jobs wait in the queue until there is one. Run ", h("code", "paceline worker"), " on a machine."];
  return ui.empty("No worker is connected", advice);
}

function totals(workers) {
  const sum = (of) => count(workers.reduce((total, worker) => total + of(worker), 0));
  return ui.facts("card.stats", [
    ["Workers", count(workers.length)],
    ["Devices", sum((worker) => worker.devices)],
    ["Busy", sum((worker) => worker.devices - worker.free_devices)],
    ["Free", sum((worker) => (worker.draining ? 0 : worker.free_devices))],
  ]);
}

function card(worker, jobs) {
  const state = worker.draining ? ui.badge("draining", "paused") : ui.badge("ready", "succeeded");
  return h(
    "section.card.padded.stack",
    { "data-key": worker.id },
    h(
      "div",
      h("div.title", h("h2", worker.name), state, worker.draining && h("small", "It takes no new jobs.")),
      h("p.muted", `${worker.platform} · ${plural(worker.threads, "thread")} a device`),
    ),
    h("ul.devices", devices(worker, jobs)),
  );
}

/** Of other users' jobs the API tells only how many devices they hold, so the devices around them have no numbers. */
function devices(worker, jobs) {
  const noun = worker.accelerator === "cuda" ? "GPU" : "CPU slot";
  const held = new Map(worker.jobs.flatMap((share) => share.devices.map((index) => [index, jobs.get(share.job_id)])));
  const others = worker.devices - worker.free_devices - held.size;
  let unplaced = others;
  return Array.from({ length: worker.devices }, (_, index) => {
    const label = h("small", others && !held.has(index) ? noun : `${noun} ${index}`);
    if (held.has(index)) return h("li.busy", label, ui.jobLink(held.get(index)));
    if (unplaced-- > 0) return h("li.busy", label, "Another user's job");
    return h("li", label, h("span.muted", worker.draining ? "Idle" : "Free"));
  });
}
