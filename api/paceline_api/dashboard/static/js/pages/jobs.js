import { remember } from "../address.js";
import { all } from "../api.js";
import { MAX_SERIES } from "../charts/chart.js";
import { complain } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { NONE, number, sentence } from "../format.js";
import { direction, hasBest, hasEpochs, headline, modeOf, results } from "../metrics.js";
import { pager } from "../pager.js";
import { labels } from "../sharing.js";
import { latestOnly, persist, poll } from "../timing.js";
import * as ui from "../widgets.js";
import { endedTrials, sweepBar } from "./sweep/page.js";

const STATES = [...ui.LIVE, "paused", ...ui.ENDED];

export async function jobsPage(root, { me, query, signal }) {
  const chosen = new Set(
    query
      .get("selected")
      ?.match(/[\w-]+/g)
      ?.slice(0, MAX_SERIES),
  );
  const list = h("div.stack");
  const pages = pager(() => refresh());
  let jobs = [];

  const kinds = h("select", { name: "kind", "aria-label": "Kind" }, ui.options("All kinds", [], query.get("kind")));
  const projects = h("select", { name: "project", "aria-label": "Project" });
  patch(projects, ui.options("All projects", [], query.get("project")));
  const search = (name, label) =>
    h("input", { type: "search", name, value: query.get(name), placeholder: label, "aria-label": label });
  const form = h(
    "form.toolbar.filters",
    { role: "search", oninput: filtersChanged, onsubmit: (event) => event.preventDefault() },
    search("search", "Search by name or id"),
    h(
      "select",
      { name: "state", "aria-label": "State" },
      ui.options("All states", STATES, query.get("state"), sentence),
    ),
    kinds,
    projects,
    search("tag", "Tag"),
    search("owner", "Owner"),
  );
  const filters = () => [...new FormData(form)].map(([name, text]) => [name, text.trim()]).filter(([, text]) => text);

  function filtersChanged(event) {
    remember(Object.fromEntries(new FormData(form)));
    pages.reset();
    refresh(event?.target.type === "search" ? 0.2 : 0);
  }

  function clearFilters() {
    for (const control of form.elements) control.value = "";
    form.elements.search.focus();
    filtersChanged();
  }

  function choiceChanged() {
    remember({ selected: [...chosen].join(".") });
    draw();
  }

  function choose(job) {
    if (job.counts) return null;
    const onchange = () => {
      if (!chosen.delete(job.id)) chosen.add(job.id);
      choiceChanged();
    };
    const checked = chosen.has(job.id);
    const disabled = !checked && chosen.size >= MAX_SERIES;
    return h("input", {
      type: "checkbox",
      checked,
      disabled,
      onchange,
      "aria-label": `Select ${job.name}`,
      title: "Select, to compare",
    });
  }

  const columns = () => [
    { title: ui.unseen("Select"), kind: "choose", cell: choose },
    {
      title: "Job",
      kind: "lead",
      cell: (job) => [
        link(job),
        h("small", job.counts ? job.id : `${job.kind} · ${job.id}`),
        h("div.labels", labels(job)),
      ],
    },
    { title: "State", kind: "state", cell: (job) => [ui.badge(job.state), " ", ui.warned(job), why(job)] },
    { title: "Progress", kind: "progress", cell: progress },
    {
      title: "Time left",
      kind: "figure",
      cell: (job) => (job.counts ? null : ui.timeLeft(job)) ?? h("span.none", NONE),
    },
    { title: "Best score", kind: "figure", cell: score },
    (me.admin || jobs.some((job) => job.owner !== me.name)) && {
      title: "Owner",
      kind: "owner",
      cell: (job) => job.owner,
    },
    { title: "Created", kind: "figure", cell: (job) => ui.when(job.created_at) },
  ];

  function draw() {
    const shown = jobs.length ? ui.table("Jobs", columns(), jobs, { key: (job) => job.id }) : nothing();
    patch(list, shown, pages.buttons(), chosen.size > 0 && selection());
  }

  function selection() {
    function clear() {
      chosen.clear();
      choiceChanged();
    }
    const compare = h("a.button.primary", { href: `#/compare?jobs=${[...chosen].join(",")}` }, "Compare");
    return h(
      "div.card.actions.selection",
      h("span", { role: "status" }, chosen.size > 1 ? `${chosen.size} jobs selected` : "Select another to compare"),
      ui.button("Clear", clear),
      chosen.size > 1 && compare,
    );
  }

  function nothing() {
    if (filters().length) {
      return ui.empty("No job matches", "Try other filters, or none.", ui.button("Clear filters", clearFilters));
    }
    const advice = ["Start from an example, or run ", h("code", "paceline submit job.yaml"), " in a terminal."];
    return ui.empty("No jobs yet", advice, h("a.button.primary", { href: "#/new" }, "Start a job"));
  }

  const refresh = latestOnly(
    signal,
    (own) =>
      poll(1.5, own, async () => {
        jobs = await pages.read("overview", Object.fromEntries(filters()), own);
        draw();
      }),
    complain,
  );

  ui.setTitle("Jobs");
  root.append(ui.heading("Jobs"), form, list);
  refresh();
  const lists = ["trainers", "projects"].map((path) => persist(signal, () => all(path, { signal })));
  const [trainers, mine] = await Promise.all(lists);
  const known = ["sweep", "script", "predict", ...trainers.map((each) => each.kind)];
  patch(kinds, ui.options("All kinds", known, kinds.value));
  patch(
    projects,
    ui.options(
      "All projects",
      mine.map((each) => each.name),
      projects.value,
    ),
  );
}

function why(job) {
  const text = ui.remedy(job) ? `${job.reason}.${ui.remedy(job)}` : (job.reason ?? job.error?.message);
  return text && h("small.clamped", { title: text }, text);
}

// A row is a job, or a sweep, which has `counts`.
const link = (row) => (row.counts ? h("a.name", { href: `#/sweeps/${row.id}` }, row.name) : ui.jobLink(row));

const progress = (row) =>
  row.counts
    ? [sweepBar(row), h("small", `${endedTrials(row)} of ${row.spec.sweep.trials} trials`)]
    : [ui.progressBar(row), h("small", ui.position(row))];

function score(job) {
  if (job.counts) return [number(job.best_value), h("small", job.spec.sweep.metric, direction(job.spec.sweep.mode))];
  const name = headline(job);
  if (!name) return h("span.none", NONE);
  // A script may have scored better at a step that it did not save.
  const whose = hasBest(job) ? !hasEpochs(job) && "best checkpoint" : job.kind !== "predict" && "latest";
  return [number(results(job)[name]), h("small", name, direction(modeOf(job, name))), whose && h("small", whose)];
}
