import { all, readBlob, request, saveBlob } from "../../api.js";
import { Board } from "../../charts/board.js";
import { interruptions } from "../../charts/marks.js";
import { metricNames } from "../../charts/series.js";
import { complain } from "../../dialogs.js";
import { SPLITS, atTrueEpochs, byImportance, hasEpochs, parts } from "../../metrics.js";
import { LIVE, button } from "../../widgets.js";
import { reloader } from "./reload.js";

export function curvesTab(panel, feed, signal) {
  let steps = [];

  async function saveCsv() {
    const csv = await request(`${feed.path}/metrics`, { query: { format: "csv" }, read: readBlob });
    saveBlob(csv, `${feed.job.id}-metrics.csv`);
  }

  const source = {
    // An epoch can take hours, and one point is no curve.
    unit: () => (hasEpochs(feed.job) && feed.metrics.length > 1 ? "epoch" : "step"),
    byStepOnly: () => !hasEpochs(feed.job),
    unitChanged: () => reload(),
    panels: (unit) =>
      panels(unit === "step" && hasEpochs(feed.job) ? steps : atTrueEpochs(feed.job, feed.metrics)),
    marks: (unit) =>
      interruptions(feed.events).map(({ step, label }) => ({
        label,
        x: unit === "step" ? step : inEpochs(step, feed),
      })),
    whyEmpty: (unit) =>
      LIVE.includes(feed.job.state)
        ? `They appear here after the first ${unit === "step" ? "steps" : "epoch"}.`
        : `The job has no metrics by ${unit}. Its events say how far it came.`,
  };
  const board = new Board(
    source,
    signal,
    button("Download CSV", () => saveCsv().catch(complain), "small"),
  );
  const reload = reloader(
    feed,
    signal,
    () => !panel.hidden && board.unit === "step" && hasEpochs(feed.job),
    async (own) => {
      steps = await all(`${feed.path}/steps`, { signal: own });
      board.draw();
    },
  );

  panel.append(board.element);
  return () => {
    reload();
    board.draw();
  };
}

/** A chart for each quantity, with a line for each split that has it. */
function panels(rows) {
  const charts = Map.groupBy(byImportance(metricNames(rows)), (metric) => parts(metric).quantity);
  const line = (metric) => {
    const { split } = parts(metric);
    return { key: metric, label: split ?? metric, colour: split ? SPLITS.indexOf(split) : SPLITS.length, rows, metric };
  };
  return [...charts].map(([title, metrics]) => ({
    title,
    lines: metrics.map(line).sort((a, b) => a.colour - b.colour),
  }));
}

/** The last epoch may be a part of one, so only a job with several tells its epochs' length by its first. */
function inEpochs(step, { metrics: epochs, job }) {
  return step / (epochs.length > 1 ? epochs[0].step / epochs[0].epoch : job.progress.total_steps / job.spec.epochs);
}
