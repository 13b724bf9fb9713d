// Pause, resume, cancel, clone and delete, each where the job's state allows it.

import { request } from "../../api.js";
import { ask, askToDestroy, complain, toast } from "../../dialogs.js";
import { h } from "../../dom.js";
import { ENDED, LIVE, button, field } from "../../widgets.js";

export function actions(job, feed) {
  const ended = ENDED.includes(job.state);
  async function order(verb, changes) {
    try {
      await request(`jobs/${job.id}/${verb}`, { method: "POST", body: changes && JSON.stringify(changes) });
    } finally {
      feed.refresh(); // not awaited: it runs until the page is left
    }
  }
  const pause = () => job.state !== "stopping" && order("pause").catch(complain);
  return [
    LIVE.includes(job.state)
      ? button("Pause", pause, "plain", { "aria-disabled": job.state === "stopping" })
      : button("Resume", () => askToResume(job, order), job.state === "paused" ? "primary" : "plain"),
    h("a.button", { href: `#/new?clone=${job.id}` }, "Clone"),
    ended
      ? button("Delete", () => askToDelete(job), "danger")
      : button("Cancel", () => askToCancel(job, order), "danger"),
  ];
}

function askToResume({ spec, state }, order) {
  const now = {
    epochs: spec.epochs,
    devices: spec.resources.devices,
    chunk_size: spec.chunk_size,
    time_limit_seconds: spec.time_limit_seconds,
  };
  const input = (name, step) => h("input", { type: "number", name, value: now[name], min: 0, step });
  const lead = state === "succeeded" && "epochs" in spec ? "Give it more epochs, and it goes on" : "It goes on";
  return ask({
    title: "Resume this job?",
    confirm: "Resume",
    dismiss: "Not now",
    body: [
      h("p", `${lead} from its latest checkpoint.`),
      h(
        "div.fields",
        "epochs" in spec && field("Epochs", input("epochs", "any")),
        field("Devices", input("devices", 1)),
        "chunk_size" in spec && field("Chunk size", input("chunk_size", 1)),
        field("Time limit, in seconds", input("time_limit_seconds", "any")),
      ),
    ],
    act(form) {
      const given = [...form].filter(([, text]) => text).map(([name, text]) => [name, Number(text)]);
      return order("resume", Object.fromEntries(given.filter(([name, value]) => value !== now[name])));
    },
  });
}

function askToCancel(job, order) {
  return askToDestroy({
    title: "Cancel this job?",
    body: h("p", h("b", job.name), " stops at once. Its checkpoints stay, and training since the latest is lost."),
    confirm: "Cancel the job",
    act: () => order("cancel"),
  });
}

function askToDelete(job) {
  return askToDestroy({
    title: "Delete this job?",
    body: h("p", h("b", job.name), " is removed for good, with its metrics, logs and checkpoints."),
    confirm: "Delete",
    async act() {
      await request(`jobs/${job.id}`, { method: "DELETE" });
      toast(`Deleted ${job.name}.`);
      location.replace("#/jobs");
    },
  });
}
