// A checkpoint's files, as a tree with a search.

import { h, patch } from "../../dom.js";
import { bytes, count, plural } from "../../format.js";
import * as ui from "../../widgets.js";

/** A folder of no more files than this shows them in its place. */
const FEW = 5;
const PAGE = 50;

const total = (files) => files.reduce((sum, file) => sum + file.size, 0);

/** `get(checkpoint, name)` downloads a file. What is open, and the search, outlast each `show(checkpoint, title)`. */
export function fileTree(get) {
  const heading = h("h2");
  const label = "Search the files";
  const search = h("input", { type: "search", placeholder: label, "aria-label": label, oninput: () => draw() });
  const list = h("div");
  const element = h("section.stack", { hidden: true }, h("div.toolbar", heading, h("div.actions", search)), list);
  /** For each open folder, how many of its entries are shown. */
  const shown = new Map([["", PAGE]]);
  let checkpoint = null;

  function change(folder, entries) {
    if (entries) shown.set(folder, entries);
    else shown.delete(folder);
    draw();
  }

  /** In a folder that is too full to show, the largest come first, as those are the weights. */
  function rowsOf(folder, entries, depth) {
    const most = shown.get(folder);
    if (entries.length > PAGE) entries.sort((a, b) => b.size - a.size);
    const within = ({ name, files }) =>
      files && shown.has(name) ? rowsOf(name, entriesOf(name, files), depth + 1) : [];
    const row = (entry) => ({ ...entry, depth, label: entry.name.slice(folder.length) });
    const rows = entries.slice(0, most).flatMap((entry) => [row(entry), ...within(entry)]);
    const left = entries.length - most;
    return left > 0 ? [...rows, { name: `${folder}/`, folder, left, depth }] : rows;
  }

  function entriesOf(folder, files) {
    const below = Map.groupBy(files, ({ name }) => name.slice(0, name.indexOf("/", folder.length) + 1));
    const folders = [...below].filter(([name]) => name);
    const entries = ([name, inside]) => (inside.length > FEW ? [{ name, files: inside, size: total(inside) }] : inside);
    return [...(below.get("") ?? []), ...folders.flatMap(entries)];
  }

  function nameOf({ name, label, files, folder, left, depth }) {
    const link = (text, onclick, more) => h("button.link.text", { type: "button", onclick, ...more }, text);
    const isOpen = shown.has(name);
    const toggle = () => change(name, !isOpen && PAGE);
    const content = left
      ? link(`Show more of the ${count(left)} others`, () => change(folder, shown.get(folder) * 4))
      : files
        ? [link(label, toggle, { "aria-expanded": isOpen }), h("small", plural(files.length, "file"))]
        : h("span.text", label);
    const indent = Array.from({ length: depth }, () => h("i"));
    return h("div.entry", indent, content);
  }

  const getButton = ({ name }) => ui.button("Get", () => get(checkpoint, name), "small", { title: name });
  const columns = [
    { title: "File", kind: "path", cell: nameOf },
    { title: "Size", kind: "figure", cell: (row) => !row.left && bytes(row.size) },
    { title: ui.unseen("Download"), kind: "buttons", cell: (row) => !row.left && !row.files && getButton(row) },
  ];

  function draw() {
    const files = Object.entries(checkpoint.files).map(([name, { size }]) => ({ name, size }));
    const wanted = search.value.trim().toLowerCase();
    const entries = wanted ? files.filter(({ name }) => name.toLowerCase().includes(wanted)) : entriesOf("", files);
    const table = ui.table("Files", columns, rowsOf("", entries, 0), { key: (row) => row.name, kind: "files" });
    patch(list, entries.length ? table : h("p.muted", "No file has that in its path."));
    search.hidden = files.length <= FEW && !wanted;
  }

  function show(chosen, title) {
    element.hidden = !(checkpoint = chosen);
    if (!chosen) return;
    patch(heading, title);
    draw();
  }

  return { element, show };
}
