// A table may have thousands of columns, so they are shown as a list that can be searched.

import { ask } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { plural } from "../format.js";
import * as ui from "../widgets.js";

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

/** Goes on to the editor. */
export function askForTarget({ id, columns }) {
  const choice = (name) =>
    h("label", h("input", { type: "radio", name: "target", value: name, required: true }), h("span.text", name));
  return ask({
    title: "Which column is the target?",
    confirm: "Continue",
    body: [h("p.muted", "The model learns to predict it from the others."), searchable(columns, choice)],
    act(form) {
      if (form.has("target"))
        location.hash = `#/new?${new URLSearchParams({ dataset: id, target: form.get("target") })}`;
    },
  });
}

export const columnsButton = (dataset) =>
  ui.button(`Show all ${plural(dataset.columns.length, "column")}`, () => showColumns(dataset), "small");
