import { download, request, send, upload } from "../api.js";
import { ask, askToDestroy, complain, toast } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { bytes, count, plural } from "../format.js";
import { pager } from "../pager.js";
import { labels, mayChange, projectField } from "../sharing.js";
import { latestOnly, poll } from "../timing.js";
import * as ui from "../widgets.js";
import { askForTarget, columnsButton, targetsOf } from "./columns.js";
import { isProse } from "./starting-points.js";

const FORMATS =
  "A table (CSV, Parquet or xlsx), chats or prompts (JSON Lines), arrays (.npz, .npy or IDX), a zip of images with a folder a class or a metadata.csv, or VRPLIB files.";
const NAMES_SHOWN = 8;

export function datasetsPage(root, { me, signal }) {
  const list = h("div.stack");
  const pages = pager(() => refresh());
  const add = (kind) => ui.button("Upload a dataset", () => askToUpload(added).catch(complain), kind);

  function added() {
    pages.reset();
    refresh();
  }

  const actions = (dataset) =>
    h(
      "div.actions",
      !["code", "model"].includes(dataset.form) &&
        !dataset.problem &&
        (targetsOf(dataset).length > 0
          ? ui.button("Train on it", () => askForTarget(dataset), "small")
          : h("a.button.small", { href: `#/new?dataset=${dataset.id}` }, "Train on it")),
      ui.button("Download", () => download(`datasets/${dataset.id}/archive`, complain), "small"),
      mayChange(me, dataset) && [
        ui.button("Share", () => askToShare(dataset).then(() => void refresh(), complain), "small"),
        ui.button("Delete", () => askToDelete(dataset).then(() => void refresh()), "small.danger"),
      ],
    );

  const columns = (datasets) => [
    {
      title: "Dataset",
      kind: "lead",
      cell: (each) => [
        h("b.name", each.name),
        h("small", `version ${each.version} · ${each.id}`),
        h("div.labels", labels(each)),
      ],
    },
    { title: "Contents", kind: "wide", cell: contents },
    { title: "Size", kind: "figure", cell: (each) => [bytes(each.size), h("small", plural(each.file_count, "file"))] },
    (me.admin || datasets.some((each) => each.owner !== me.name)) && {
      title: "Owner",
      kind: "owner",
      cell: (each) => each.owner,
    },
    { title: "Added", kind: "figure", cell: (each) => ui.when(each.created_at) },
    { title: ui.unseen("Actions"), kind: "buttons", cell: actions },
  ];

  const refresh = latestOnly(
    signal,
    (own) =>
      poll(5, own, async () => {
        const datasets = await pages.read("datasets", {}, own);
        const advice = [`${FORMATS} To try things out, `, h("code", "builtin:digits"), " needs no upload."];
        const shown = datasets.length
          ? ui.table("Datasets", columns(datasets), datasets, { key: (each) => each.id })
          : ui.empty("No datasets yet", advice, add("primary"));
        patch(list, shown, pages.buttons());
      }),
    complain,
  );

  ui.setTitle("Datasets");
  root.append(ui.heading("Datasets", add("plain")), list);
  refresh();
}

function contents(dataset) {
  const columns = isProse(dataset) ? null : dataset.columns;
  const { form, arrays, files, contents: decoded, problem, source } = dataset;
  if (problem) return [ui.badge("unreadable", "failed"), h("small.text", problem)];
  const shapes = arrays && Object.entries(arrays).map(([name, { shape }]) => `${name} (${shape.join(" × ")})`);
  const names = columns ?? shapes ?? files.map((file) => file.name);
  const more = names.length > NAMES_SHOWN ? ` and ${count(names.length - NAMES_SHOWN)} more` : "";
  const sizes = [decoded?.rows && plural(decoded.rows, "row"), columns && plural(columns.length, "column")];
  return [
    [isProse(dataset) ? "text" : form, ...sizes].filter(Boolean).join(" · "),
    h("small.clamped", names.slice(0, NAMES_SHOWN).join(", ") + more),
    columns?.length > NAMES_SHOWN && columnsButton(dataset),
    source && h("small", `read from ${source}`),
  ];
}

/** `changed` is called once the dataset is stored, or has been removed again. */
async function askToUpload(changed) {
  const name = h("input", { name: "name", required: true, maxlength: 200, autocomplete: "off" });
  const progress = h("div");
  let suggested = "";

  function suggestName(event) {
    const stem = event.target.files[0]?.name.replace(/(\.\w+)?(\.gz)?$/, "") ?? "";
    if (name.value === suggested) name.value = suggested = stem;
  }

  function onProgress(sent, total) {
    const words = sent < total ? `${bytes(sent)} of ${bytes(total)}` : "Storing…";
    patch(progress, h("progress", { value: sent, max: total, "aria-label": "Upload" }), h("small", words));
  }

  return ask({
    title: "Upload a dataset",
    confirm: "Upload",
    stoppable: true,
    body: [
      ui.field(
        "Files",
        h("input", { type: "file", name: "file", multiple: true, required: true, onchange: suggestName }),
        FORMATS,
      ),
      ui.field("Name", name, "A spec names it as data.train. A name used again makes a new version."),
      await projectField(),
      progress,
    ],
    async act(form, signal) {
      const dataset = await upload("datasets", form, { onProgress, signal }).finally(() => patch(progress));
      if (signal.aborted) await send("DELETE", `datasets/${dataset.id}`).catch(complain);
      else toast(`Uploaded ${dataset.name}, version ${dataset.version}.`);
      changed();
    },
  });
}

async function askToShare(dataset) {
  return ask({
    title: "Share this dataset",
    confirm: "Save",
    body: await projectField(dataset.project),
    act: (form) => send("PATCH", `datasets/${dataset.id}`, { project: form.get("project") || null }),
  });
}

function askToDelete(dataset) {
  return askToDestroy({
    title: "Delete this dataset?",
    body: h(
      "p",
      `Version ${dataset.version} of `,
      h("b", dataset.name),
      " is removed for good. Jobs that read it can no longer be resumed.",
    ),
    confirm: "Delete",
    act: () => request(`datasets/${dataset.id}`, { method: "DELETE" }),
  });
}
