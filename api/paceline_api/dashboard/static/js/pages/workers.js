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

const faults = (worker) => Object.entries(worker.faulty_devices);

const noun = (worker) => (worker.accelerator === "cuda" ? "GPU" : "CPU slot");

function totals(workers) {
  const sum = (of) => count(workers.reduce((total, worker) => total + of(worker), 0));
  return ui.facts("card.stats", [
    ["Workers", count(workers.length)],
    ["Devices", sum((worker) => worker.devices)],
    ["Busy", sum((worker) => worker.devices - worker.free_devices - faults(worker).length)],
    ["Free", sum((worker) => (worker.draining ? 0 : worker.free_devices))],
    workers.some((worker) => faults(worker).length) && ["Out of service", sum((worker) => faults(worker).length)],
  ]);
}

function card(worker, jobs) {
  const usable = faults(worker).length < worker.devices;
  const ready = usable ? ui.badge("ready", "succeeded") : ui.badge("out of service", "failed");
  const state = worker.draining ? ui.badge("draining", "paused") : ready;
  return h(
    "section.card.padded.stack",
    { "data-key": worker.id },
    h(
      "div",
      h("div.title", h("h2", worker.name), state, worker.draining && h("small", "It takes no new jobs.")),
      h("p.muted", `${worker.platform} · ${plural(worker.threads, "thread")} a device`),
    ),
    h("ul.devices", devices(worker, jobs)),
    faults(worker).map(([index, why]) =>
      ui.notice("bad", h("b", `${noun(worker)} ${index} is out of service. `), h("span.text", why)),
    ),
  );
}

/** Of other users' jobs the API tells only how many devices they hold, so the devices around them have no numbers. */
function devices(worker, jobs) {
  const held = new Map(worker.jobs.flatMap((share) => share.devices.map((index) => [index, jobs.get(share.job_id)])));
  const faulty = new Set(faults(worker).map(([index]) => Number(index)));
  const known = new Set([...held.keys(), ...faulty]);
  const others = worker.devices - worker.free_devices - known.size;
  let unplaced = others;
  return Array.from({ length: worker.devices }, (_, index) => {
    const label = h("small", others && !known.has(index) ? noun(worker) : `${noun(worker)} ${index}`);
    if (faulty.has(index)) return h("li.faulty", label, "Out of service");
    if (held.has(index)) return h("li.busy", label, ui.jobLink(held.get(index)));
    if (unplaced-- > 0) return h("li.busy", label, "Another user's job");
    return h("li", label, h("span.muted", worker.draining ? "Idle" : "Free"));
  });
}
