import { postSpec, request } from "../api.js";
import { explain } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { EXAMPLES } from "../examples.js";
import { inline, toYaml, withoutUnset } from "../specs.js";
import { latestOnly } from "../timing.js";
import * as ui from "../widgets.js";

const TYPING_SECONDS = 0.25;

// What was typed, by address, so that a look at another page does not lose it.
const drafts = new Map();

export async function newJobPage(root, { me, query, signal }) {
  const draft = `${me.name} ${query}`;
  const start = await startingPoint(query, signal);
  const sources = { ...(start && { [start.title]: start.text }), ...EXAMPLES };
  const verdict = h("div", { role: "status" });
  const stored = h("div");
  const submit = h("button.button.primary", "Start job");
  const editor = h("textarea.listing", {
    spellcheck: "false",
    autocapitalize: "off",
    wrap: "off",
    oninput: () => edited(TYPING_SECONDS),
    onkeydown(event) {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
    },
  });
  const picker = h(
    "select",
    { onchange: pick },
    Object.keys(sources).map((title) => h("option", { value: title }, title)),
  );
  const form = h(
    "form.card.padded.stack",
    { onsubmit },
    ui.field("Start from", picker),
    ui.field("Spec, as YAML", editor),
    h("div.actions", submit, h("small", "or Ctrl + Enter")),
  );
  let key;

  function refuse(error) {
    const item = ({ field, message }) => h("li", field && [h("code", field), " "], message);
    const reasons = error.fields?.length ? h("ul", error.fields.map(item)) : h("p", explain(error));
    editor.ariaInvalid = String(error.status === 422);
    patch(
      verdict,
      ui.notice("bad", h("b", error.status === 422 ? "The spec needs mending." : "The job cannot start."), reasons),
    );
    patch(stored);
  }

  const check = latestOnly(
    signal,
    async (own) => {
      const spec = await postSpec(editor.value, { dryRun: true, signal: own });
      editor.ariaInvalid = null;
      patch(verdict, ui.notice("good", h("b", "The spec is valid."), " Here it is with its defaults filled in."));
      patch(stored, h("div.card", ui.specListing(spec)));
    },
    refuse,
  );

  function edited(delay) {
    // One key for one text: sending it twice, by a double click or after a lost answer, makes one job.
    key = crypto.getRandomValues(new Uint32Array(4)).join("-");
    drafts.set(draft, { title: picker.value, text: editor.value });
    check(delay);
  }

  function pick() {
    editor.value = sources[picker.value];
    edited();
  }

  async function onsubmit(event) {
    event.preventDefault();
    try {
      const job = await postSpec(editor.value, { key });
      drafts.delete(draft);
      if (!signal.aborted) location.hash = `#/${job.trials ? "sweeps" : "jobs"}/${job.id}`;
    } catch (error) {
      refuse(error);
      verdict.scrollIntoView({ block: "nearest" });
    }
  }

  ui.setTitle("New job");
  root.append(ui.heading("New job"), h("div.halves", form, h("div.stack", verdict, stored)));
  if (drafts.has(draft)) picker.value = drafts.get(draft).title;
  editor.value = drafts.get(draft)?.text ?? sources[picker.value];
  edited();
}

async function startingPoint(query, signal) {
  const id = (name) => encodeURIComponent(query.get(name));
  if (query.has("clone")) return cloneOf(await request(`jobs/${id("clone")}`, { signal }), signal);
  return query.has("dataset") && trainingOn(await request(`datasets/${id("dataset")}`, { signal }));
}

async function cloneOf({ id, name, spec }, signal) {
  // A field that is unset is left out, unless its default would then take its place.
  const short = withoutUnset(spec);
  const filled = await postSpec(toYaml(short), { dryRun: true, signal }).catch(() => spec);
  const sections = Object.entries(spec).flatMap(([key, value]) => {
    if (inline(filled[key]) !== inline(value)) return [[key, value]];
    return key in short ? [[key, short[key]]] : [];
  });
  return { title: `A clone of ${name}`, text: `# A clone of ${id}.\n${toYaml(Object.fromEntries(sections))}` };
}

function trainingOn(dataset) {
  const spec = { name: dataset.name, ...suiting(dataset), ...(dataset.form !== "table" && { epochs: 10 }) };
  return { title: `The dataset ${dataset.name}`, text: `# A guess from the dataset's contents.\n${toYaml(spec)}` };
}

function suiting({ id, form, columns, arrays }) {
  if (form === "vrplib") return { trainer: { kind: "routing" }, data: { validation: id } };
  const kind = Object.keys(arrays ?? {}).some((name) => /^rewards?$/i.test(name)) ? "off_policy" : "supervised";
  return { trainer: { kind }, data: { train: id, ...(columns?.length && { target: columns.at(-1) }) } };
}
