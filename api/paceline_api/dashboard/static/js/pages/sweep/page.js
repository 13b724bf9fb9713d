// One sweep: where it stands, its plots, and a table of its trials.

import { remember } from "../../address.js";
import { request } from "../../api.js";
import { askToDestroy, complain, toast } from "../../dialogs.js";
import { h, patch } from "../../dom.js";
import { NONE, count, number, plural, sentence } from "../../format.js";
import { editButton, labels, mayChange } from "../../sharing.js";
import { inline } from "../../specs.js";
import { latestOnly, poll } from "../../timing.js";
import * as ui from "../../widgets.js";
import { allCurves, parallelCoordinates, scatter } from "./plots.js";

const MAX_DRAWN = 500;
const MAX_ROWS = 200;

export function sweepPage(root, { me, path: [id], query, signal }) {
  const [top, plots, list] = [h("div.stack"), h("div.stack"), h("div.stack")];
  let sweep = null;
  let analysed = null;
  let order = { title: query.get("sort"), sign: query.has("reverse") ? -1 : 1 };

  async function act(verb) {
    await request(`sweeps/${id}/${verb}`, { method: "POST" });
    refresh();
  }

  function sortBy(title, sign) {
    order = { title, sign };
    remember({ sort: title, reverse: sign < 0 && "1" });
    patch(list, trialsTable(sweep, order, sortBy));
  }

  async function load(own) {
    sweep = await request(`sweeps/${id}`, { signal: own });
    ui.setTitle(`${sweep.name}, ${sweep.state}`);
    patch(
      top,
      header(sweep, me, act, () => void refresh()),
      standing(sweep),
      ui.why(sweep),
    );
    patch(list, trialsTable(sweep, order, sortBy));
    const version = JSON.stringify([sweep.state, sweep.counts, sweep.state === "running" && Date.now() >> 13]);
    if (version === analysed) return;
    plots.replaceChildren(...figures(sweep, await request(`sweeps/${id}/analysis`, { signal: own })));
    analysed = version;
  }

  root.append(top, plots, list);
  let refresh;
  return new Promise((_, reject) => (refresh = latestOnly(signal, (own) => poll(2, own, () => load(own)), reject))());
}

export const endedTrials = ({ counts }) =>
  ["succeeded", "failed", "pruned", "cancelled"].reduce((sum, state) => sum + (counts[state] ?? 0), 0);

export const sweepBar = (sweep) =>
  ui.progressBar({ state: sweep.state, progress: { step: endedTrials(sweep), total_steps: sweep.spec.sweep.trials } });

function header(sweep, me, act, changed) {
  const { id, name, state, spec } = sweep;
  const destroy = (verb, what, run) => () =>
    askToDestroy({
      title: `${verb} this sweep?`,
      body: h("p", h("b", name), what),
      confirm: `${verb} the sweep`,
      act: run,
    });
  async function remove() {
    await request(`sweeps/${id}`, { method: "DELETE" });
    toast(`Deleted ${name}.`);
    location.replace("#/jobs");
  }
  const about = [
    h("code", id),
    `${spec.sweep.search} search`,
    (me.admin || sweep.owner !== me.name) && `by ${sweep.owner}`,
    ui.when(sweep.created_at),
  ];
  return h(
    "div.heading",
    h(
      "div",
      h("div.title", h("h1", name), h("span", { role: "status" }, ui.badge(state)), labels(sweep)),
      h(
        "p.about",
        about.filter(Boolean).map((each) => h("span", each)),
      ),
    ),
    h(
      "div.actions",
      h("a.button", { href: `#/new?clone=${id}` }, "Clone"),
      mayChange(me, sweep) && [
        ["queued", "running"].includes(state) && ui.button("Pause", () => act("pause").catch(complain)),
        ["paused", "cancelled"].includes(state) && ui.button("Resume", () => act("resume").catch(complain), "primary"),
        editButton(sweep, `sweeps/${id}`, changed),
        ui.ENDED.includes(state)
          ? ui.button("Delete", destroy("Delete", " is removed for good, with all of its jobs.", remove), "danger")
          : ui.button(
              "Cancel",
              destroy("Cancel", " and its jobs stop at once.", () => act("cancel")),
              "danger",
            ),
      ],
    ),
  );
}

function standing(sweep) {
  const { metric, mode, trials, folds } = sweep.spec.sweep;
  const counts = Object.entries(sweep.counts).map(([state, each]) => `${count(each)} ${state}`);
  const best = sweep.trials[sweep.best_trial];
  const rungs = sweep.rungs.length > 0 && `after epoch ${sweep.rungs.join(", ")}`;
  return ui.facts("card.stats", [
    ["Trials", `${count(endedTrials(sweep))} of ${count(trials)}`, sweepBar(sweep), h("small", counts.join(", "))],
    ["Best value", best ? valueOf(best) : NONE, metric && h("small", `${metric}, ${mode}`)],
    [
      sweep.state === "succeeded" ? "Winner" : "Leader",
      best ? linkTo(sweep, sweep.best_job, `Trial ${best.number}`) : NONE,
    ],
    ["Pruning", rungs ? "Halving" : "None", rungs && h("small", rungs), folds && h("small", `${folds} folds`)],
  ]);
}

const linkTo = (sweep, id, name) =>
  sweep.deleted_jobs.includes(id) ? h("span.muted", `${name} (deleted)`) : ui.jobLink({ id, name });

const valueOf = ({ value, spread }) =>
  number(value) + (value != null && spread != null ? ` ± ${number(spread, 2)}` : "");

/** The furthest first, and then the best, as the service ranks them. */
function bestFirst({ trials, spec }) {
  const sign = spec.sweep.mode === "max" ? -1 : 1;
  const reached = (trial) => (trial.value == null ? 0 : trial.values.length);
  return trials.toSorted((a, b) => reached(b) - reached(a) || sign * (a.value - b.value) || a.number - b.number);
}

function figures(sweep, { curves, importances }) {
  const { metric, parameters } = sweep.spec.sweep;
  const all = bestFirst(sweep).slice(0, MAX_DRAWN);
  const scored = all.filter((trial) => trial.value != null);
  if (!scored.length) return [ui.empty("No results yet", "The plots appear when the first trial has a value.")];
  const when = sweep.rungs.length ? `${metric} after ${plural(sweep.rungs[0], "epoch")}` : metric;
  const card = (title, note, draw) =>
    h("figure.card.chart.drawn", h("figcaption", h("h2", title), h("small", note)), draw(`${title}: ${note}`));
  const share = ([path, each]) =>
    h(
      "label.share",
      h("span", path),
      h("progress.running", { value: each, max: 1 }),
      h("b", `${Math.round(100 * each)}%`),
    );
  const paths = Object.entries(parameters);
  const some = sweep.trials.length > MAX_DRAWN ? `the best ${MAX_DRAWN} trials` : "all trials";
  return [
    h(
      "div.charts",
      card(metric, some, (label) => allCurves(label, all, curves)),
      Object.keys(importances).length > 1 && card("Importance", when, () => Object.entries(importances).map(share)),
      paths.map(([path, each]) => card(path, when, (label) => scatter(label, scored, path, each))),
    ),
    paths.length > 0 &&
      card("Parallel coordinates", when, (label) => parallelCoordinates(label, scored, parameters, metric)),
  ].filter(Boolean);
}

function trialsTable(sweep, order, sortBy) {
  const { metric, parameters } = sweep.spec.sweep;
  const ranking = bestFirst(sweep);
  const places = new Map(ranking.map((trial, place) => [trial, place]));
  const links = ({ jobs, number: trial }) =>
    jobs.length > 1
      ? [
          h("b", trial),
          h(
            "small",
            jobs.map((job, fold) => [linkTo(sweep, job, `fold ${fold}`), " "]),
          ),
        ]
      : jobs.length
        ? linkTo(sweep, jobs[0], `Trial ${trial}`)
        : `Trial ${trial}`;
  const state = (trial) => [
    ui.badge(trial.state, trial.state === "pruned" ? "cancelled" : trial.state),
    trial.state === "pruned" && h("small", `after ${plural(sweep.rungs[trial.values.length - 1], "epoch")}`),
    trial.error && h("small.clamped", { title: trial.error.message }, trial.error.message),
  ];
  const columns = [
    { name: "Trial", kind: "lead", by: (trial) => trial.number, cell: links },
    { name: "State", kind: "state", by: (trial) => trial.state, cell: state },
    { name: metric ?? "Value", kind: "figure", by: (trial) => places.get(trial), cell: valueOf },
    ...Object.keys(parameters).map((path) => {
      const of = (trial) => trial.parameters[path];
      const by = (trial) => (typeof of(trial) === "number" ? of(trial) : inline(of(trial)));
      return { name: path, kind: "figure", by, cell: (trial) => inline(of(trial)) };
    }),
  ];
  const { by } = columns.find((column) => column.name === order.title) ?? columns[2];
  const rows = ranking.toSorted((a, b) => order.sign * ((by(a) > by(b)) - (by(a) < by(b))));
  const sortable = (column) => {
    const arrow = column.by === by && h("span", { "aria-hidden": true }, order.sign > 0 ? " ↓" : " ↑");
    return {
      ...column,
      title: h("button", { type: "button", onclick: () => sortBy(column.name, column.by === by ? -order.sign : 1) }, column.name, arrow),
    };
  };
  return [
    ui.table("Trials", columns.map(sortable), rows.slice(0, MAX_ROWS), {
      key: (trial) => trial.number,
      kind: "trials",
    }),
    rows.length > MAX_ROWS && h("p.muted", sentence(`the first ${MAX_ROWS} of ${count(rows.length)}, in this order.`)),
  ];
}
