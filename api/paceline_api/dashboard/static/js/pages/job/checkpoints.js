import { all, download } from "../../api.js";
import { complain } from "../../dialogs.js";
import { h, patch } from "../../dom.js";
import { bytes, count, number, plural } from "../../format.js";
import { hasEpochs, headline } from "../../metrics.js";
import * as ui from "../../widgets.js";
import { reloader } from "./reload.js";

const WEIGHTS = "model.safetensors";
const FILES_SHOWN = 200;

export function checkpointsTab(panel, feed, signal) {
  const save = (checkpoint, part) => download(`${feed.path}/checkpoints/${checkpoint.id}/${part}`, complain);

  /** One that was saved in the middle of an epoch has the scores of the last epoch that was scored. */
  function scoredEarlier({ step, metrics }) {
    const scored = hasEpochs(feed.job) && feed.metrics.findLast((row) => row.step <= step);
    return (
      scored && scored.step < step && Object.keys(metrics).length > 0 && h("small", `from epoch ${count(scored.epoch)}`)
    );
  }

  function buttons(checkpoint) {
    const names = Object.keys(checkpoint.files);
    const offer = (label, part, title) => ui.button(label, () => save(checkpoint, part), "small", { title });
    return h(
      "div.actions",
      Object.hasOwn(checkpoint.files, WEIGHTS) && offer("Weights", `files/${WEIGHTS}`, `${WEIGHTS} alone`),
      offer("Download", "archive", `A tar of ${names.length > 5 ? plural(names.length, "file") : names.join(", ")}`),
    );
  }

  function files(checkpoint) {
    const entries = Object.entries(checkpoint.files);
    const fetchFile = (name) => save(checkpoint, `files/${encodeURIComponent(name)}`);
    const columns = [
      { title: "File", kind: "wide", cell: ([name]) => h("span.text", name) },
      { title: "Size", kind: "figure", cell: ([, file]) => bytes(file.size) },
      {
        title: ui.unseen("Download"),
        kind: "buttons",
        cell: ([name]) =>
          h(
            "div.actions",
            ui.button("Get", () => fetchFile(name), "small", { title: name }),
          ),
      },
    ];
    return [
      h("h2", "Files of the latest checkpoint"),
      ui.table("Files", columns, entries.slice(0, FILES_SHOWN), { key: ([name]) => name }),
      entries.length > FILES_SHOWN && h("p.muted", `And ${count(entries.length - FILES_SHOWN)} more.`),
    ];
  }

  function listing(checkpoints) {
    // The loss too, as it is most often what picks the best.
    const scores = [...new Set([headline(feed.job), "val/loss"])].filter((name) =>
      Object.hasOwn(feed.job.metrics, name),
    );
    const tags = (each) => [
      each.best && hasEpochs(feed.job) && ui.badge("best", "succeeded"),
      each === checkpoints[0] && ui.badge("latest", "queued"),
    ];
    const columns = [
      {
        title: "Checkpoint",
        kind: "lead",
        cell: (each) => [
          h(
            "div.title",
            h("b", feed.job.kind === "predict" ? plural(each.step, "row") : `Step ${count(each.step)}`),
            tags(each),
          ),
          h("small", each.id),
        ],
      },
      checkpoints.some((each) => each.epoch !== null) && {
        title: "Epoch",
        kind: "figure",
        cell: (each) => each.epoch !== null && count(each.epoch),
      },
      ...scores.map((name) => ({
        title: name,
        kind: "figure",
        cell: (each) => [number(each.metrics[name]), scoredEarlier(each)],
      })),
      { title: "Size", kind: "figure", cell: (each) => bytes(each.size) },
      { title: "Saved", kind: "figure", cell: (each) => ui.when(each.created_at) },
      { title: ui.unseen("Downloads"), kind: "buttons", cell: buttons },
    ];
    return [
      ui.table("Checkpoints", columns, checkpoints, { key: (each) => each.id }),
      h(
        "p.muted",
        "In a terminal, ",
        h("code", `paceline download ${feed.job.id}`),
        ` fetches the ${hasEpochs(feed.job) ? "best" : "latest"} one and checks its hashes.`,
      ),
      !hasEpochs(feed.job) && files(checkpoints[0]),
    ];
  }

  async function load(own) {
    const checkpoints = (await all(`${feed.path}/checkpoints`, { signal: own })).reverse();
    const advice = hasEpochs(feed.job)
      ? "One is saved at each best epoch, at a pause, at the end, and as often as the spec's checkpoint section says."
      : "They appear here as the job saves them. For a script, that is what it writes in its working folder and to $PACELINE_OUTPUT.";
    patch(panel, checkpoints.length ? listing(checkpoints) : ui.empty("No checkpoints yet", advice));
  }

  return reloader(feed, signal, () => !panel.hidden, load);
}
