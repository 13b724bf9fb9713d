import { all, download } from "../../api.js";
import { complain } from "../../dialogs.js";
import { h, patch } from "../../dom.js";
import { bytes, count, number, plural } from "../../format.js";
import { hasBest, hasEpochs, headline, trueEpoch, watched } from "../../metrics.js";
import * as ui from "../../widgets.js";
import { fileTree } from "./files.js";
import { reloader } from "./reload.js";

const WEIGHTS = "model.safetensors";

export function checkpointsTab(panel, feed, signal) {
  const save = (checkpoint, part) => download(`${feed.path}/checkpoints/${checkpoint.id}/${part}`, complain);
  const list = h("div.stack");
  const tree = fileTree((checkpoint, name) => save(checkpoint, `files/${encodeURIComponent(name)}`));
  const place = ({ step }) => (feed.job.kind === "predict" ? plural(step, "row") : `Step ${count(step)}`);
  let checkpoints = [];
  let opened = null;

  function showFiles(checkpoint) {
    opened = checkpoint.id;
    draw();
    tree.element.scrollIntoView({ block: "nearest" });
  }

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
      (checkpoints.length > 1 || hasEpochs(feed.job)) && ui.button("Files", () => showFiles(checkpoint), "small"),
      Object.hasOwn(checkpoint.files, WEIGHTS) && offer("Weights", `files/${WEIGHTS}`, `${WEIGHTS} alone`),
      offer("Download", "archive", `A tar of ${names.length > 5 ? plural(names.length, "file") : names.join(", ")}`),
    );
  }

  function listing() {
    // Also the metric that picks the best, which is most often the loss.
    const scores = [...new Set([headline(feed.job), watched(feed.job) ?? "val/loss"])].filter((name) =>
      Object.hasOwn(feed.job.metrics, name),
    );
    const tags = (each) => [
      each.best && hasBest(feed.job) && ui.badge("best", "succeeded"),
      each === checkpoints[0] && ui.badge("latest", "queued"),
    ];
    const columns = [
      {
        title: "Checkpoint",
        kind: "lead",
        cell: (each) => [h("div.title", h("b", place(each)), tags(each)), h("small", each.id)],
      },
      checkpoints.some((each) => each.epoch !== null) && {
        title: "Epoch",
        kind: "figure",
        cell: (each) => each.epoch !== null && count(trueEpoch(feed.job, each.epoch)),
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
        ` fetches the ${hasBest(feed.job) ? "best" : "latest"} one and checks its hashes.`,
      ),
    ];
  }

  function draw() {
    const advice = hasEpochs(feed.job)
      ? "One is saved at each best epoch, at a pause, at the end, and as often as the spec's checkpoint section says."
      : "They appear here as the job saves them. For a script, that is what it writes in its working folder and to $PACELINE_OUTPUT.";
    const none = ui.ENDED.includes(feed.job.state) ? "No checkpoints" : "No checkpoints yet";
    patch(list, checkpoints.length ? listing() : ui.empty(none, advice));
    // A trainer's files are always the same few, so they wait to be asked for.
    const chosen = checkpoints.find((each) => (opened ? each.id === opened : each.best && !hasEpochs(feed.job)));
    tree.show(chosen, checkpoints.length > 1 && chosen ? `Files at step ${count(chosen.step)}` : "Files");
  }

  async function load(own) {
    checkpoints = (await all(`${feed.path}/checkpoints`, { signal: own })).reverse();
    if (!checkpoints.some((each) => each.id === opened)) opened = null;
    draw();
  }

  panel.append(list, tree.element);
  return reloader(feed, signal, () => !panel.hidden, load);
}
