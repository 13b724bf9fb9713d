import { all, request, route, send, unlessGone } from "../api.js";
import { gpuInUse, inUse } from "../charts/system.js";
import { complain } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { count, moment, plural, sizes } from "../format.js";
import { latestOnly, poll } from "../timing.js";
import * as ui from "../widgets.js";
import { poolCard, workerLabels } from "./pools.js";

export function workersPage(root, { me, signal }) {
  const body = h("div.stack");
  const jobs = new Map();

  function drainButton({ id, draining }) {
    const act = () => send("POST", route("workers", id, draining ? "undrain" : "drain"));
    return (
      me.admin && ui.button(draining ? "Undrain" : "Drain", () => act().then(() => void refresh(), complain), "small")
    );
  }

  async function load(own) {
    const workers = await all("workers", { query: { include: "lost" }, signal: own });
    const pools = await all("pools", { signal: own });
    for (const { job_id: id } of workers.flatMap((worker) => worker.jobs)) {
      if (jobs.has(id)) continue;
      jobs.set(id, (await request(`jobs/${id}`, { signal: own }).catch(unlessGone)) ?? { id, name: id });
    }
    const live = workers.filter((worker) => worker.state !== "lost");
    const cards = workers.map((worker) => (live.includes(worker) ? card : lostCard)(worker, jobs, drainButton(worker)));
    const titled = (title, content) => content.length > 0 && [h("h2.section", title), content];
    if (pools.length) patch(body, totals(live, pools), titled("Pools", pools.map(poolCard)), titled("Machines", cards));
    else patch(body, live.length ? totals(live, pools) : nothing(), cards);
  }

  const refresh = latestOnly(signal, (own) => poll(2, own, () => load(own)), complain);
  ui.setTitle("Workers");
  root.append(ui.heading("Workers", me.admin && h("a.button", { href: "#/workers/tokens" }, "Worker tokens")), body);
  refresh();
}

function nothing() {
  const remedy = ["Run ", h("code", "paceline worker"), " on a machine, with a worker token from the administrator."];
  return ui.empty("No worker is connected", ["Jobs wait in the queue until there is one. ", remedy]);
}

const faults = (worker) => Object.entries(worker.faulty_devices);

const noun = (worker) => (worker.accelerator === "cuda" ? "GPU" : "CPU slot");

function totals(workers, pools) {
  const sum = (of, items = workers) => count(items.reduce((total, each) => total + of(each), 0));
  return ui.facts("card.stats", [
    ["Workers", count(workers.length)],
    pools.length > 0 && ["Pending workers", sum((pool) => pool.pending, pools)],
    ["Devices", sum((worker) => worker.devices)],
    ["Busy", sum((worker) => worker.devices - worker.free_devices - faults(worker).length)],
    ["Free", sum((worker) => (worker.draining ? 0 : worker.free_devices))],
    workers.some((worker) => faults(worker).length) && ["Out of service", sum((worker) => faults(worker).length)],
  ]);
}

function frame(worker, state, tool, ...content) {
  const drained = worker.draining && h("small", "It takes no new jobs, also after a restart.");
  const origin = worker.pool ? `from the pool ${worker.pool}` : worker.token && `joined with the token ${worker.token}`;
  const curves = h(
    "a.button.small",
    { href: `#/workers/system?${new URLSearchParams({ name: worker.name })}` },
    "Curves",
  );
  const images = worker.runs_images && "runs images";
  const about = [worker.platform, `${plural(worker.threads, "thread")} a device`, ...sizes(worker), images, origin];
  return h(
    "section.card.padded.stack",
    { "data-key": worker.id, "aria-label": worker.name },
    h(
      "div",
      h("div.heading", h("div.title", h("h2", worker.name), state, drained), h("div.actions", curves, tool)),
      h("p.muted", about.filter(Boolean).join(" · ")),
      workerLabels(worker.labels),
    ),
    content,
  );
}

function card(worker, jobs, tool) {
  const usable = faults(worker).length < worker.devices;
  const ready = usable ? ui.badge("ready", "succeeded") : ui.badge("out of service", "failed");
  const idle = !worker.jobs.length && worker.free_devices + faults(worker).length === worker.devices;
  return frame(
    worker,
    worker.draining ? ui.badge(idle ? "drained" : "draining", "paused") : ready,
    tool,
    inUse(worker.system) && h("p", inUse(worker.system)),
    h("ul.devices", devices(worker, jobs), withoutDevices(worker, jobs)),
    faults(worker).map(([index, why]) =>
      ui.notice("bad", h("b", `${noun(worker)} ${index} is out of service. `), h("span.text", why)),
    ),
  );
}

function lostCard(worker, jobs, tool) {
  const held = worker.jobs.length > 0 || worker.free_devices + faults(worker).length < worker.devices;
  const what = held ? "It held these jobs, which were put back in the queue:" : "It held no job.";
  return frame(
    worker,
    ui.badge("lost", "failed"),
    tool,
    ui.notice("bad", h("b", `Last seen ${moment(worker.last_seen)}. `), what),
    held &&
      h(
        "ul.devices",
        devices(worker, jobs).filter((device) => device.matches(".busy")),
        withoutDevices(worker, jobs),
      ),
  );
}

function withoutDevices(worker, jobs) {
  const shares = worker.jobs.filter((share) => !share.devices.length);
  return shares.map((share) => h("li.busy", h("small", "No device"), ui.jobLink(jobs.get(share.job_id))));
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
    const use = (!others || known.has(index)) && h("small", gpuInUse(worker.system, index));
    if (faulty.has(index)) return h("li.faulty", label, "Out of service");
    if (held.has(index)) return h("li.busy", label, ui.jobLink(held.get(index)), use);
    if (unplaced-- > 0) return h("li.busy", label, "Another user's job");
    return h("li", label, h("span.muted", worker.draining ? "Idle" : "Free"), use);
  });
}
