// Several jobs: their curves overlaid, and the fields in which their specs differ.

import { all, request, unlessGone } from "../api.js";
import { Board } from "../charts/board.js";
import { MAX_SERIES } from "../charts/chart.js";
import { metricNames } from "../charts/series.js";
import { complain } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { NONE, number } from "../format.js";
import { byImportance, hasEpochs, parts, results } from "../metrics.js";
import { fields } from "../specs.js";
import { latestOnly, persist, poll } from "../timing.js";
import * as ui from "../widgets.js";

const UNLISTED = /^(name|project|tags|notify\..*|optimizer\.survey)$/;

export async function comparePage(root, { query, signal }) {
  const ids = [...new Set(query.get("jobs")?.match(/[\w-]+/g))].slice(0, MAX_SERIES);
  ui.setTitle("Compare");
  root.append(ui.heading("Compare"));
  if (ids.length < 2) {
    const advice = `Select 2 to ${MAX_SERIES} jobs in the list, and press Compare.`;
    return root.append(ui.empty("Nothing to compare", advice, h("a.button", { href: "#/jobs" }, "Go to the jobs")));
  }

  const read = (id) => request(`jobs/${id}`, { signal }).catch(unlessGone);
  const jobs = (await persist(signal, () => Promise.all(ids.map(read)))).filter(Boolean);
  let runs = jobs.map((job, colour) => ({ job, colour, label: labelOf(job, jobs), epoch: [], step: [], read: {} }));
  const tables = h("div.stack");
  const source = {
    unit: () => (jobs.every(hasEpochs) && jobs.some((job) => job.spec.epochs >= 2) ? "epoch" : "step"),
    byStepOnly: () => !jobs.some(hasEpochs),
    unitChanged: () => refresh(),
    panels: (unit) => panels(runs, unit),
    whyEmpty: (unit) => `None of these jobs has metrics by ${unit} so far.`,
  };
  const board = new Board(source, signal);

  // By polling: a browser allows a host six connections, which as many streams would use up.
  const refresh = latestOnly(
    signal,
    (own) =>
      poll(2, own, async () => {
        const changed = await Promise.all(runs.map((run) => update(run, board.unit, own).catch(unlessGone)));
        runs = runs.filter((_, at) => changed[at] !== null);
        const gone = ids.filter((id) => !runs.some((run) => run.job.id === id));
        const note = ui.notice("warn", h("b", "Left out, as deleted or no longer shared: "), `${gone.join(", ")}.`);
        patch(tables, gone.length > 0 && note, runs.length > 0 && sideBySide(runs));
        if (!changed.every((each) => each === false)) board.draw();
      }),
    complain,
  );

  root.append(tables, board.element);
  refresh();
}

const labelOf = (job, jobs) =>
  jobs.some((other) => other !== job && other.name === job.name) ? `${job.name} (${job.id.slice(-4)})` : job.name;

/** Read what is new of a run, and say whether anything was. */
async function update(run, unit, signal) {
  const path = `jobs/${run.job.id}`;
  const job = (run.job = await request(path, { signal }));
  const version = `${job.state} ${job.attempt}`;
  const same = run.read[unit] === version;
  if (same && job.state !== "running") return false;
  if (unit === (hasEpochs(job) ? "epoch" : "step")) {
    const kept = same ? run[unit] : [];
    // A script's last step may still gain values, so it is read again.
    const cursor = hasEpochs(job) ? kept.length : (kept.pop()?.step ?? 0);
    run[unit] = kept.concat(await all(`${path}/metrics`, { cursor, signal }));
  } else if (unit === "step") {
    run.step = await all(`${path}/steps`, { signal });
  }
  run.read[unit] = version;
  return true;
}

function panels(runs, unit) {
  const names = runs.map((run) => metricNames(run[unit]));
  return byImportance(new Set(names.flatMap((each) => [...each]))).map((metric) => ({
    title: metric,
    lines: runs
      .filter((_, at) => names[at].has(metric))
      .map((run) => ({ key: run.job.id, label: run.label, colour: run.colour, rows: run[unit], metric })),
  }));
}

const breakable = (path) => path.split(/(?<=[./_])/).map((piece) => [piece, h("wbr")]);

const decisionOn = (job, path) =>
  Object.entries(job.decided).findLast(([each]) => `${path}.`.startsWith(`${each}.`))?.[1];

/** A value that a job has yet to decide is no difference from one that the others have all decided alike. */
function differs(path, jobs, specs) {
  const isOpen = (job, at) => !job.progress.total_steps && [undefined, "auto"].includes(specs[at].get(path));
  const allDecide = jobs.every((job, at) => isOpen(job, at) || decisionOn(job, path));
  const compared = specs.filter((_, at) => !(allDecide && isOpen(jobs[at], at)));
  return new Set((compared.length ? compared : specs).map((spec) => spec.get(path))).size > 1;
}

/** One table with a column for each job: how it stands, its best scores, and its spec where the specs differ. */
function sideBySide(runs) {
  const jobs = runs.map((run) => run.job);
  const specs = jobs.map((job) => new Map(fields(job.spec)));
  const paths = new Set(specs.flatMap((spec) => [...spec.keys()]));
  const differing = [...paths].filter((path) => !UNLISTED.test(path) && differs(path, jobs, specs));
  const scores = byImportance(new Set(jobs.flatMap((job) => Object.keys(results(job))))).filter((name) =>
    ["val", "test"].includes(parts(name).split),
  );

  const row = (name, cells) =>
    h(
      "tr",
      h("th", { scope: "row" }, breakable(name)),
      cells.map((cell) => h("td", cell)),
    );
  const group = (title, rows) =>
    h(
      "tbody",
      { "aria-label": title },
      h("tr", h("th.group", { scope: "rowgroup", colspan: runs.length + 1 }, title)),
      rows,
    );
  const head = ({ job, colour, label }) =>
    h("th", { scope: "col" }, h(`i.swatch.series-${colour}`), ui.jobLink({ id: job.id, name: label }));
  const setting = (job, value, path) =>
    value ? h("code", { title: decisionOn(job, path)?.reason }, value) : h("span.muted", NONE);

  return h(
    "div.card.scrolls",
    h(
      "table.comparison",
      { "aria-label": "The jobs side by side" },
      h("thead", h("tr", h("td"), runs.map(head))),
      h(
        "tbody",
        row(
          "State",
          jobs.map((job) => [ui.badge(job.state), h("small", ui.position(job))]),
        ),
      ),
      group(
        differing.length ? "Where the specs differ" : "The specs are the same",
        differing.map((path) =>
          row(
            path,
            jobs.map((job, at) => setting(job, specs[at].get(path), path)),
          ),
        ),
      ),
      scores.length > 0 &&
        group(
          "Best scores",
          scores.map((name) =>
            row(
              name,
              jobs.map((job) => number(results(job)[name])),
            ),
          ),
        ),
    ),
  );
}
