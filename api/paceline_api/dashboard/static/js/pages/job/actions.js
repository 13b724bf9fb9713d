// What can be done with a job, where its state allows it. A project's other members can only build on it.

import { all, request } from "../../api.js";
import { ask, askToDestroy, complain, toast } from "../../dialogs.js";
import { h } from "../../dom.js";
import { count, plural } from "../../format.js";
import { hasEpochs } from "../../metrics.js";
import { editButton, mayChange } from "../../sharing.js";
import { ENDED, LIVE, button, field, notice } from "../../widgets.js";
import { showStacks } from "./stacks.js";
import { addButton } from "../models/adding.js";
import { askForRows } from "./predict.js";

export function actions(job, me, feed) {
  const ended = ENDED.includes(job.state);
  async function order(verb, changes) {
    try {
      await request(`jobs/${job.id}/${verb}`, { method: "POST", body: changes && JSON.stringify(changes) });
    } finally {
      feed.refresh(); // not awaited: it runs until the page is left
    }
  }
  const pause = () => job.state !== "stopping" && order("pause").catch(complain);
  const resume = () => askToResume(job, order).catch(complain);
  // Only more epochs give a job that has succeeded anything to do.
  const isDone = job.state === "succeeded" && (!hasEpochs(job) || job.spec.survey?.only);
  const hasModel = hasEpochs(job) && job.kind !== "routing" && Object.keys(job.best_metrics).length > 0;
  const building = [
    hasModel && button("Predict", () => askForRows(job).catch(complain)),
    !job.warnings.some((each) => each.kind === "nothing_stored") && addButton(job),
    h("a.button", { href: `#/new?clone=${job.id}` }, "Clone"),
  ];
  if (!mayChange(me, job)) return building;
  return [
    LIVE.includes(job.state)
      ? button("Pause", pause, "plain", { "aria-disabled": job.state === "stopping" })
      : !isDone && button("Resume", resume, job.state === "paused" ? "primary" : "plain"),
    ["running", "stopping"].includes(job.state) && button("Stacks", () => showStacks(job).catch(complain)),
    building,
    editButton(job, feed.path, () => void feed.refresh()),
    ended
      ? button("Delete", () => askToDelete(job).catch(complain), "danger")
      : button("Cancel", () => askToCancel(job, order), "danger"),
  ];
}

function whereItResumes({ kind, state }, latest) {
  if (!latest) return "It has no checkpoint, so it starts from step 0.";
  if (kind === "predict") return `It goes on after the ${plural(latest.step, "row")} that it has stored.`;
  const checkpoint = `its latest checkpoint${latest.step ? `, of step ${count(latest.step)}` : ""}`;
  if (kind === "script") return `Its command runs again, with the files of ${checkpoint}.`;
  return `${state === "succeeded" ? "Give it more epochs, and it" : "It"} goes on from ${checkpoint}.`;
}

async function askToResume(job, order) {
  const { spec } = job;
  const latest = (await all(`jobs/${job.id}/checkpoints`)).at(-1);
  const now = {
    epochs: spec.epochs,
    devices: spec.resources.devices,
    chunk_size: spec.chunk_size,
    time_limit_seconds: spec.time_limit_seconds,
  };
  const shown = (value) => (value === "auto" ? { placeholder: value } : { value });
  // The service reads the text. A field of the type "number" would turn 2,5 into 25.
  const input = (name) => h("input", { name, autocomplete: "off", ...shown(now[name]) });
  return ask({
    title: "Resume this job?",
    confirm: "Resume",
    dismiss: "Not now",
    body: [
      h("p", whereItResumes(job, latest)),
      h(
        "div.fields",
        "epochs" in spec && field("Epochs", input("epochs")),
        field("Devices", input("devices")),
        "chunk_size" in spec && field("Chunk size", input("chunk_size")),
        field("Time limit, in seconds", input("time_limit_seconds")),
      ),
    ],
    act(form) {
      const edited = [...form].filter(([name, text]) => text.trim() && text.trim() !== String(now[name]));
      return order("resume", Object.fromEntries(edited));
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

/** What a sweep loses with one of its jobs. */
function lossTo(sweep, job) {
  const losses = [
    sweep.best_job === job.id && "It is the winner, so the sweep will have no model to download.",
    sweep.state === "cancelled" && "The sweep can then no longer be resumed.",
  ].filter(Boolean);
  return losses.length > 0 && notice("warn", "This job belongs to ", h("b", sweep.name), `. ${losses.join(" ")}`);
}

async function askToDelete(job) {
  const sweep = job.sweep && (await request(`sweeps/${job.sweep}`, { query: { trials: "false" } }));
  return askToDestroy({
    title: sweep?.best_job === job.id ? "Delete the sweep's winner?" : "Delete this job?",
    body: [
      h("p", h("b", job.name), " is removed for good, with its metrics, logs and checkpoints."),
      sweep && lossTo(sweep, job),
    ],
    confirm: "Delete",
    async act() {
      await request(`jobs/${job.id}`, { method: "DELETE" });
      toast(`Deleted ${job.name}.`);
      location.replace(sweep ? `#/sweeps/${sweep.id}` : "#/jobs");
    },
  });
}
