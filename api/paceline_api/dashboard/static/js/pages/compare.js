// Several jobs: their curves overlaid, and the fields in which their specs differ.

import { all, request, unlessGone } from "../api.js";
import { Board } from "../charts/board.js";
import { MAX_SERIES } from "../charts/chart.js";
import { metricNames } from "../charts/series.js";
import { complain } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { NONE, count, number, shellLine } from "../format.js";
import {
  atTrueEpochs,
  bestOf,
  byImportance,
  direction,
  hasBest,
  hasEpochs,
  isScore,
  modeOf,
  results,
} from "../metrics.js";
import { fields } from "../specs.js";
import { latestOnly, persist, poll } from "../timing.js";
import * as ui from "../widgets.js";

const UNLISTED = /^(name|project|tags|notify\..*|optimizer\.survey)$/;
/** What is decided for a job does not depend on these. */
const INCIDENTAL = /^(seed|priority|time_limit_seconds|(resources|checkpoint)\..*)$/;
const REFERENCES = { ds: "datasets", job: "jobs" };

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
  const named = await persist(signal, () => referredTo(jobs, signal));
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
        patch(tables, gone.length > 0 && note, runs.length > 0 && sideBySide(runs, named));
        if (!changed.every((each) => each === false)) board.draw();
      }),
    complain,
  );

  root.append(tables, board.element);
  refresh();
}

const labelOf = (job, jobs) =>
  jobs.some((other) => other !== job && other.name === job.name) ? `${job.name} (${job.id.slice(-4)})` : job.name;

/** By their ids, the datasets and the jobs in which the specs differ. One that is gone is null. */
async function referredTo(jobs, signal) {
  const specs = jobs.map(settingsOf);
  const ids = new Set(differences(jobs, specs).flatMap((path) => specs.map((spec) => spec.get(path))));
  const read = async ([id, kind]) => [id, await request(`${REFERENCES[kind]}/${id}`, { signal }).catch(unlessGone)];
  const found = [...ids].map((id) => id?.match(/^(ds|job)-[0-9a-f]{12}$/)).filter(Boolean);
  return new Map(await Promise.all(found.map(read)));
}

/** Read what is new of a run, and say whether anything was. */
async function update(run, shown, signal) {
  const path = `jobs/${run.job.id}`;
  const job = (run.job = await request(path, { signal }));
  const unit = hasEpochs(job) ? shown : "step";
  const version = `${job.state} ${job.attempt}`;
  const same = run.read[unit] === version;
  if (same && job.state !== "running") return false;
  if (unit === (hasEpochs(job) ? "epoch" : "step")) {
    const kept = same ? run[unit] : [];
    // A script's last step may still gain values, so it is read again.
    const cursor = hasEpochs(job) ? kept.length : (kept.pop()?.step ?? 0);
    run[unit] = kept.concat(atTrueEpochs(job, await all(`${path}/metrics`, { cursor, signal })));
  } else {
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

/** The fields of its spec, with what its packages and its image turned out to be. */
function settingsOf({ spec, packages, image_digest }) {
  const settings = new Map(fields({ ...spec, ...(packages.length > 0 && { packages }), image_digest }));
  return spec.command ? settings.set("command", shellLine(spec.command)) : settings;
}

/** Whether the job has yet to decide the value. It may lack a field that is decided for another. */
const isOpen = (path, jobs, job, spec) =>
  hasEpochs(job) &&
  !job.progress.total_steps &&
  (spec.has(path) ? spec.get(path) === "auto" : jobs.some((other) => decisionOn(other, path)));

/** The paths. A job that is asked the same as the others will decide the same, so then its open values are left out. */
function differences(jobs, specs) {
  const paths = [...new Set(specs.flatMap((spec) => [...spec.keys()]))].filter((path) => !UNLISTED.test(path));
  const among = (path, compared) => new Set(compared.map((spec) => spec.get(path))).size > 1;
  const settled = (path) => specs.filter((spec, at) => !isOpen(path, jobs, jobs[at], spec));
  const isAsked = (path) => jobs.some((job, at) => !isOpen(path, jobs, job, specs[at]) && !decisionOn(job, path));
  const known = paths.filter((path) => among(path, isAsked(path) ? specs : settled(path)));
  const causes = known.filter((path) => !INCIDENTAL.test(path));
  // Each optimizer has its own rate, though both specs may still say `auto`.
  const follows = (path) => !settled(path).length && causes.some((cause) => cause === path.replace(/\w+$/, "name"));
  return causes.length ? paths.filter((path) => among(path, specs) || follows(path)) : known;
}

function score({ job, step: rows }, name) {
  const { value, step, isBest } = bestOf(job, rows, name);
  if (value == null) return h("span.muted", NONE);
  const stored = hasBest(job) && results(job)[name];
  const notes = [
    step != null && `at step ${count(step)}`,
    step != null && typeof stored === "number" && stored !== value && `best checkpoint ${number(stored)}`,
    !isBest && job.kind !== "predict" && "latest",
  ];
  return [number(value), notes.map((note) => note && h("small", note))];
}

/** One table with a column for each job: how it stands, its best scores, and its spec where the specs differ. */
function sideBySide(runs, named) {
  const jobs = runs.map((run) => run.job);
  const specs = jobs.map(settingsOf);
  const differing = differences(jobs, specs);
  const scoresOf = (job) => Object.keys({ ...job.metrics, ...job.best_metrics }).filter((name) => isScore(job, name));
  const scores = byImportance(new Set(jobs.flatMap(scoresOf)));

  const row = (name, cells, mode) =>
    h(
      "tr",
      h("th", { scope: "row" }, breakable(name), direction(mode)),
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
  function setting(job, spec, path) {
    const value = spec.get(path);
    if (isOpen(path, jobs, job, spec)) return h("span.muted", "not decided yet");
    if (!value) return h("span.muted", NONE);
    if (!named.has(value)) return h("code.text", { title: decisionOn(job, path)?.reason }, value);
    const found = named.get(value);
    const name = found?.version ? `${found.name}, version ${found.version}` : found && ui.jobLink(found);
    return [name ?? h("span.muted", "deleted, or not shared"), h("small", value)];
  }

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
          jobs.map((job) => [ui.badge(job.state), " ", ui.warned(job), h("small", ui.position(job))]),
        ),
      ),
      group(
        differing.length ? "Where the specs differ" : "The specs are the same",
        differing.map((path) =>
          row(
            path,
            jobs.map((job, at) => setting(job, specs[at], path)),
          ),
        ),
      ),
      scores.length > 0 &&
        group(
          "Best scores",
          scores.map((name) =>
            row(
              name,
              runs.map((run) => score(run, name)),
              jobs.map((job) => modeOf(job, name)).find(Boolean),
            ),
          ),
        ),
    ),
  );
}
