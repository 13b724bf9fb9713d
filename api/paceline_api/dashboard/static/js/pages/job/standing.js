// The card with a job's figures: its progress, time, score and devices.

import { h } from "../../dom.js";
import { NONE, bytes, count, duration, number, plural, sentence, sizes } from "../../format.js";
import { bestOf, direction, hasBest, hasEpochs, headline, modeOf, results, trueEpoch, watched } from "../../metrics.js";
import * as ui from "../../widgets.js";

// The phases that take at least a hundredth of the time, the longest first.
function phases(seconds) {
  const total = Object.values(seconds).reduce((sum, each) => sum + each, 0);
  return Object.entries(seconds)
    .filter(([, each]) => each > total / 100)
    .sort(([, one], [, other]) => other - one)
    .map(([phase, each]) => `${phase}\u00a0${Math.round((100 * each) / total)}%`)
    .join(", ");
}

/** What it asks of its workers, beside devices. */
function needs({ require = {}, max_workers: most, ...amounts }) {
  const asked = [
    ...Object.entries(require).map(([name, values]) => `${name}=${values.join(" or ")}`),
    ...sizes(amounts),
    most && `at most ${plural(most, "worker")}`,
  ].filter(Boolean);
  return asked.length > 0 && h("small", `needs ${asked.join(", ")}`);
}

/** Beside a best, the values of the checkpoint that one would download and of the present, where they differ. */
function score(job, rows) {
  const name = headline(job);
  if (!name) return ["Score", NONE];
  const { value, step, isBest } = bestOf(job, rows, name);
  const others = { "best checkpoint": hasBest(job) ? results(job)[name] : null, latest: job.metrics[name] };
  // A trainer's best checkpoint need not have the best value of this metric.
  const where = step != null ? `at step ${count(step)}` : isBest && watched(job) !== name && "at the best checkpoint";
  return [
    isBest ? "Best score" : "Latest score",
    number(value),
    h("small", name, direction(modeOf(job, name)), where && `, ${where}`),
    Object.entries(others).map(([of, each]) => each != null && each !== value && h("small", `${of} ${number(each)}`)),
  ];
}

export function standing({ job, metrics }) {
  const { progress, state } = job;
  const { devices: most, min_devices: fewest } = job.spec.resources;
  const epochs = hasEpochs(job) && h("small", `in ${plural(trueEpoch(job, metrics.length), "epoch")}`);
  const steps = epochs && progress.total_steps && `step ${count(progress.step)} of ${count(progress.total_steps)}`;
  const speed =
    state === "running" && progress.samples_per_second && `${number(progress.samples_per_second, 3)} rows a second`;
  const tokens = speed && progress.tokens_per_second && `${number(progress.tokens_per_second, 3)} tokens a second`;
  const elapsed =
    job.started_at && job.finished_at && duration((new Date(job.finished_at) - new Date(job.started_at)) / 1000);
  const trained = !ui.LIVE.includes(state) && metrics.reduce((sum, item) => sum + item.seconds, 0);
  const placed = job.attempt > 0 && `attempt ${job.attempt}, on ${job.workers.join(", ")}`;
  const spent = progress.seconds && h("small", phases(progress.seconds));
  const peak = progress.peak_memory_bytes?.device ?? progress.peak_memory_bytes?.host;
  const memory = peak && h("small", `peak memory ${bytes(peak)}`);
  return ui.facts("card.stats", [
    ["Progress", sentence(ui.position(job)), ui.progressBar(job), steps && h("small", steps)],
    trained
      ? ["Training time", duration(trained), epochs, spent]
      : [
          elapsed ? "Time taken" : "Time left",
          elapsed || (ui.timeLeft(job) ?? NONE),
          speed && h("small", speed),
          tokens && h("small", tokens),
          spent,
        ],
    job.kind !== "predict" && score(job, metrics),
    [
      "Devices",
      count((fewest && job.ranks) || most),
      fewest && h("small", `elastic, from ${fewest} to ${most}`),
      needs(job.spec.resources),
      placed && h("small", placed),
      memory,
    ],
  ]);
}
