// A prediction job's scores and its first rows. Every cell is users' text, and is shown only as text.

import { download, request, unlessGone } from "../../api.js";
import { complain } from "../../dialogs.js";
import { h, patch } from "../../dom.js";
import { count, number, plural } from "../../format.js";
import { byImportance, direction, modeOf } from "../../metrics.js";
import * as ui from "../../widgets.js";
import { reloader } from "./reload.js";

const ROWS = 50;
const COUNTS = {
  "test/rows": "scored",
  "test/rows_without_target": "without a target",
  "test/rows_of_unseen_class": "of a class that training never saw",
};
const isFraction = (cell) => /^-?\d+(\.\d{5,}|(\.\d+)?e[-+]\d+)$/.test(cell);
const isNumber = (cell) => /^(-?\d+(\.\d+)?(e[-+]\d+)?)?$/.test(cell);

function scores({ job, events }) {
  const names = byImportance(Object.keys(job.metrics).filter((name) => !Object.hasOwn(COUNTS, name)));
  if (!names.length) {
    const why = events.findLast((each) => each.kind === "unscored")?.message;
    return why && ui.notice("queued", h("span.text", why));
  }
  const counted = Object.entries(COUNTS).filter(([name]) => job.metrics[name]);
  return h(
    "section.card.padded.stack",
    { "aria-label": "Scores" },
    ui.facts(
      "scores",
      names.map((name) => [[name, direction(modeOf(job, name))], number(job.metrics[name])]),
    ),
    h("p.muted", counted.map(([name, what]) => `${plural(job.metrics[name], "row")} ${what}`).join(", "), "."),
  );
}

function table({ columns, rows }) {
  function column(name, at) {
    const isFigure = rows.every((row) => isNumber(row[at] ?? ""));
    // A kept column is shown as it was written, and so is a class that looks like a number.
    const rounds = /^(probability_|prediction)/.test(name);
    const cell = (text) => (rounds && isFraction(text) ? number(Number(text)) : text);
    return {
      title: h("span.text", name),
      kind: isFigure ? "figure" : "",
      cell: (row) => h("div.text", { title: row[at] }, cell(row[at])),
    };
  }
  return ui.table("Predictions", columns.map(column), rows, { kind: "predicted" });
}

export function predictionsTab(panel, feed, signal) {
  const [top, body] = [h("div.stack"), h("div.stack")];
  let first = null;

  function draw() {
    const { job, path } = feed;
    patch(top, scores(feed));
    if (!first) return;
    const extent = [
      job.progress.step > first.rows.length
        ? `The first ${count(first.rows.length)} of ${plural(job.progress.step, "row")}`
        : plural(first.rows.length, "row"),
      first.column_count > first.columns.length &&
        `, and ${count(first.columns.length)} of ${plural(first.column_count, "column")}`,
    ];
    const save = ui.button("Download CSV", () => download(`${path}/predictions.csv`, complain), "small");
    patch(body, h("div.extent", h("p.muted", extent), job.state === "succeeded" && save), table(first));
  }

  async function load(own) {
    if (first?.rows.length === ROWS) return;
    // The job's steps run ahead of the rows that it has saved.
    const saved = (await request(`${feed.path}/checkpoints`, { signal: own })).items.length > 0;
    if (saved)
      first = await request(`${feed.path}/predictions`, { query: { limit: ROWS }, signal: own }).catch(unlessGone);
    if (first) draw();
    else patch(body, ui.empty("No predictions yet", "The first rows appear here once the job has saved them."));
  }

  panel.append(top, body);
  const reload = reloader(feed, signal, () => !panel.hidden, load);
  return () => {
    draw();
    reload();
  };
}
