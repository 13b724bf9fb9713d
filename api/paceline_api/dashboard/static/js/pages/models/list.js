import { h } from "../../dom.js";
import { count } from "../../format.js";
import { listPage } from "../../listing.js";
import { labels } from "../../sharing.js";
import * as ui from "../../widgets.js";
import { askForJob, modelAddress } from "./adding.js";

export function modelsPage(root, { signal }) {
  const add = (action, kind) => action("Add a version", () => askForJob(), kind);
  const advice = () => [
    "Give a job's checkpoint a name and a version. Specs and commands then take it as ",
    h("code", "model:NAME@production"),
    ", and nothing that it was made from can be deleted.",
  ];
  const draw = (models, action) =>
    models.length
      ? ui.table("Models", COLUMNS, models, { key: (each) => each.name })
      : ui.empty("No models yet", advice(), add(action, "primary"));
  listPage(root, { title: "Models", path: "models", tools: (action) => add(action, "plain"), draw, signal });
}

function aliases(model) {
  const shown = Object.entries(model.aliases).map(([alias, version]) => h("span.alias", `${alias} → ${version}`));
  return shown.length ? h("div.labels", shown) : h("span.none", "None");
}

const COLUMNS = [
  {
    title: "Model",
    kind: "lead",
    cell: (each) => h("div.title", h("a.name", { href: modelAddress(each.name) }, each.name), labels(each)),
  },
  { title: "Aliases", kind: "wide", cell: aliases },
  { title: "Last version", kind: "figure", cell: (each) => count(each.last_version) },
  { title: "Owner", kind: "owner", cell: (each) => each.owner },
  { title: "Changed", kind: "figure", cell: (each) => ui.when(each.updated_at) },
];
