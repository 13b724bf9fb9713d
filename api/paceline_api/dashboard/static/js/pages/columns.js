// A table may have thousands of columns, so they are shown as a list that can be searched.

import { ask } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { plural } from "../format.js";
import * as ui from "../widgets.js";
import { languageData } from "./starting-points.js";

/** `item(name)` draws one column. */
function searchable(columns, item) {
  const list = h("ul.columns", { tabindex: 0, "aria-label": "Columns" });
  const search = h("input", { type: "search", placeholder: "Find a column", "aria-label": "Find a column", oninput });
  function oninput() {
    const found = columns.filter((name) => name.toLowerCase().includes(search.value.trim().toLowerCase()));
    patch(
      list,
      found.length ? found.map((name) => h("li", { "data-key": name }, item(name))) : h("li", "None matches."),
    );
  }
  oninput();
  return [search, list];
}

export function showColumns({ name, columns, contents }) {
  const kinds = new Map(Object.entries(contents?.columns ?? {}));
  const body = searchable(columns, (column) => [h("span.text", column), h("small", kinds.get(column))]);
  return ask({ title: `The ${plural(columns.length, "column")} of ${name}`, body, confirm: "Close", dismiss: null });
}

/** Ticks go into the set `ticked`, which also holds those that a search hides. */
export function columnChecks(columns, ticked) {
  const onchange = ({ target }) => void (target.checked ? ticked.add(target.value) : ticked.delete(target.value));
  const box = (name) => h("input", { type: "checkbox", value: name, checked: ticked.has(name), onchange });
  return searchable(columns, (name) => h("label", box(name), h("span.text", name)));
}

const LEARNING = {
  "": ["Predict from the other columns"],
  read: ["Classify a text (pretrained)", "Column of the texts"],
  write: ["Answer a prompt (pretrained)", "Column of the prompts"],
};
const PROMPTS = /^(prompt|question|instruction|query)s?$/i;
const ANSWERS = /^(completion|answer|response|output|reply|solution)s?$/i;
const BY_FOLDER = "Its folder's name";

/** The columns among which to ask for a target: a table's, or those that stand beside images. */
export const targetsOf = (dataset) =>
  languageData(dataset) ? [] : (dataset.columns ?? dataset.image_table?.columns ?? dataset.shards?.columns ?? []);

/** Goes on to the editor. */
export function askForTarget(dataset) {
  const columns = targetsOf(dataset);
  const [prompt, answer] = [PROMPTS, ANSWERS].map((names) => columns.find((each) => names.test(each)));
  const isPaired = dataset.columns && prompt && answer;
  const radio = (value) =>
    h("input", {
      type: "radio",
      name: "target",
      value,
      required: true,
      checked: Boolean(isPaired) && value === answer,
    });
  const choice = (name, value = name) => h("label", radio(value), h("span.text", name));
  const source = h("div");
  const option = ([value, [words]]) => h("option", { value, selected: Boolean(isPaired) && value === "write" }, words);
  const learn = h("select", { name: "learn", onchange }, Object.entries(LEARNING).map(option));

  function onchange() {
    const [, label] = LEARNING[learn.value];
    const texts = h("select", { name: "text", required: true }, ui.options("Choose…", columns, prompt));
    patch(source, label && ui.field(label, texts));
  }

  onchange();
  // With no target named, a column of a usual name comes before the folders.
  const hasFolders = dataset.image_table?.has_folders || dataset.shards?.is_parquet === false;
  const byFolder = hasFolders && !columns.some((name) => /^(y|labels?|targets?|class|cls)$/i.test(name));
  return ask({
    title: "Which column is the target?",
    confirm: "Continue",
    body: [
      dataset.columns
        ? [ui.field("The model learns to", learn), source, h("b", "Target")]
        : h("p.muted", "The model learns to predict it from the image."),
      searchable(columns, choice),
      byFolder && h("ul.columns", h("li", choice(BY_FOLDER, ""))),
    ],
    act(form) {
      const given = [...form].filter(([, value]) => value);
      if (form.has("target")) location.hash = `#/new?${new URLSearchParams([["dataset", dataset.id], ...given])}`;
    },
  });
}

export const columnsButton = (dataset) =>
  ui.button(`Show all ${plural(dataset.columns.length, "column")}`, () => showColumns(dataset), "small");
