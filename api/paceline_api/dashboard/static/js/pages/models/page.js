// One named model: its versions, the aliases that stand for them, and who moved those.

import { all, download, request, route, send } from "../../api.js";
import { ask, askToDestroy, complain, toast } from "../../dialogs.js";
import { h, patch } from "../../dom.js";
import { NONE, bytes, count, number } from "../../format.js";
import { buttonsColumn } from "../../listing.js";
import { byImportance } from "../../metrics.js";
import { labels, mayChange, sharingFields } from "../../sharing.js";
import { latestOnly, persist, poll } from "../../timing.js";
import * as ui from "../../widgets.js";
import { askForJob, suggestingField } from "./adding.js";

const REFRESH_SECONDS = 5;
const MOVES_SHOWN = 100;
const SCORES_SHOWN = 2;

export async function modelPage(root, { me, path: [encoded], signal }) {
  const path = `models/${encoded}`;
  await persist(signal, () => request(path, { signal })); // one that does not exist is a dead end
  const action = (label, run, kind = "small", more = {}) =>
    ui.button(label, () => run().then(() => void refresh(), complain), kind, more);

  async function load(signal) {
    const [model, versions, moves] = await Promise.all([
      request(path, { signal }),
      all(`${path}/versions`, { signal }),
      request(`${path}/history`, { query: { limit: MOVES_SHOWN }, signal }),
    ]);
    ui.setTitle(model.name);
    patch(root, header(model, versions, me, action), versionsTable(model, versions, me, action), history(model, moves));
  }

  const refresh = latestOnly(signal, (own) => poll(REFRESH_SECONDS, own, () => load(own)), complain);
  refresh();
}

function header(model, versions, me, action) {
  const reference = h("code", `model:${model.name}@${model.aliases.production ? "production" : "latest"}`);
  const about = [reference, `by ${model.owner}`, ui.when(model.created_at)].map((each) => h("span", each));
  return h(
    "div.heading",
    h("div", h("div.title", h("h1", model.name), labels(model)), h("p.about", about)),
    h(
      "div.actions",
      action("Add a version", () => askForJob(model), "plain"),
      mayChange(me, model) && [
        action("Share", () => askToShare(model, versions), "plain"),
        ui.button("Delete", () => askToDelete(model), "danger"),
      ],
    ),
  );
}

function scoresOf(versions) {
  const names = new Set(versions.flatMap((each) => Object.keys(each.metrics ?? {})));
  return byImportance(names).slice(0, SCORES_SHOWN);
}

function versionsTable(model, versions, me, action) {
  if (!versions.length) return ui.empty("No versions", "They have all been deleted.");
  const remover = (name) =>
    action("×", () => askToRemoveAlias(model, name), "bare", { "aria-label": `Remove the alias ${name}` });
  const source = ({ job, job_name: name, step, size }) =>
    job
      ? [h("a.name", { href: `#/jobs/${job}/lineage` }, name), h("small", `step ${count(step)} · ${bytes(size)}`)]
      : h("span.muted", "Its job is not shared with you.");
  const buttons = (each) => [
    action("Set an alias", () => askForAlias(model, each)),
    each.job && ui.button("Download", () => save(each), "small"),
    (each.user === me.name || mayChange(me, model)) &&
      action("Delete", () => askToDeleteVersion(model, each), "small.danger"),
  ];
  const title = ({ version, aliases, note }) => [
    h(
      "div.title",
      h("b", `Version ${version}`),
      aliases.map((name) => h("span.alias", name, remover(name))),
    ),
    note && h("p.muted.text", note),
  ];
  const score = (name) => ({ title: name, kind: "figure", cell: (each) => number(each.metrics?.[name]) });
  const columns = [
    { title: "Version", kind: "lead", cell: title },
    { title: "Job", kind: "source", cell: source },
    ...scoresOf(versions).map(score),
    { title: "Added", kind: "figure", cell: (each) => [ui.when(each.created_at), h("small", `by ${each.user}`)] },
    buttonsColumn(buttons),
  ];
  return ui.table("Versions", columns, versions, { key: (each) => each.version });
}

const save = ({ job, checkpoint }) => download(`jobs/${job}/checkpoints/${checkpoint}/archive`, complain);

function history(model, { items, next }) {
  const version = (value, otherwise) => (value ? `version ${value}` : otherwise);
  const columns = [
    { title: "Alias", kind: "wide", cell: (each) => h("b", each.alias) },
    { title: "From", kind: "figure", cell: (each) => version(each.previous, NONE) },
    { title: "To", kind: "figure", cell: (each) => version(each.version, "removed") },
    { title: "By", kind: "owner", cell: (each) => each.user },
    { title: "When", kind: "figure", cell: (each) => ui.when(each.time) },
  ];
  return (
    items.length > 0 && [
      h("h2", "History of the aliases"),
      ui.table("History", columns, items),
      next && h("p.muted", h("code", `paceline models history ${model.name}`), " has the earlier moves too."),
    ]
  );
}

function askForAlias(model, { version }) {
  const known = Object.keys({ ...model.aliases, production: 0, staging: 0 });
  const hint = "If another version has it, it moves here. Jobs that were submitted keep the version that they got.";
  return ask({
    title: `An alias for version ${version}`,
    confirm: "Set it",
    body: suggestingField("Alias", "alias", known, hint),
    act: (form) => send("PUT", route("models", model.name, "aliases", form.get("alias").trim()), { version }),
  });
}

function askToRemoveAlias(model, alias) {
  return askToDestroy({
    title: "Remove this alias?",
    body: h("p", "Specs and commands that name ", h("code", `model:${model.name}@${alias}`), " will be refused."),
    confirm: "Remove",
    act: () => send("DELETE", route("models", model.name, "aliases", alias)),
  });
}

async function askToShare(model, versions) {
  const jobs = versions.map((each) => each.job).filter(Boolean);
  const { fields, shareInputs } = await sharingFields(model.project, jobs);
  async function act(form) {
    await send("PATCH", route("models", model.name), { project: form.get("project") || null });
    await shareInputs(form);
  }
  return ask({ title: "Share this model", confirm: "Save", body: fields, act });
}

function askToDeleteVersion(model, { version }) {
  return askToDestroy({
    title: `Delete version ${version}?`,
    body: h("p", "Its job stays, and what it was made from may then be deleted. Its number is not given again."),
    confirm: "Delete",
    act: () => send("DELETE", route("models", model.name, "versions", version)),
  });
}

function askToDelete(model) {
  return askToDestroy({
    title: "Delete this model?",
    body: h("p", h("b", model.name), " is removed for good, with its versions and its history. Their jobs stay."),
    confirm: "Delete",
    async act() {
      await send("DELETE", route("models", model.name));
      toast(`Deleted ${model.name}.`);
      location.replace("#/models");
    },
  });
}
