import { postSpec } from "../api.js";
import { askToDestroy, explain } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { draftOf, randomKey } from "../drafts.js";
import { EXAMPLES } from "../examples.js";
import { bytes, sentence } from "../format.js";
import { latestOnly, persist } from "../timing.js";
import * as ui from "../widgets.js";
import { startingPoint } from "./starting-points.js";

const TYPING_SECONDS = 0.25;

function memoryCard({ bytes: total, parts, capacity, fits, summary, advice }) {
  const max = Math.max(total, capacity ?? 0);
  const row = (name, value, tone = "queued") =>
    h("div.share", h("span", name), h(`progress.${tone}`, { value, max, "aria-label": name }), h("b", bytes(value)));
  return h(
    "section.card.padded.stack.memory",
    h("h2", "Memory ", fits && ui.badge("fits", "good")),
    h("p", summary),
    advice && ui.notice("warn", advice),
    h(
      "div",
      Object.entries(parts).map(([name, size]) => row(sentence(name), size)),
      row("In all", total, fits === false ? "warn" : "running"),
      capacity && row("A device has", capacity, "good"),
    ),
  );
}

export async function newJobPage(root, { me, query, signal }) {
  const draft = draftOf(me.name, query);
  const start = await persist(signal, () => startingPoint(query, signal));
  const sources = { ...(start && { [start.title]: start.text }), ...EXAMPLES };
  const verdict = h("div.stack", { role: "status" });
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
  let title = Object.hasOwn(sources, draft.read()?.title) ? draft.read().title : picker.value;
  let key;
  let refusedKey;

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
      const { spec, warnings, memory } = await persist(own, () => postSpec("specs/check", editor.value, { signal: own }));
      if (key === refusedKey) return; // this text has been submitted meanwhile, and its refusal stays
      const reasons = warnings.map((each) => h("li", each));
      const said = warnings.length
        ? ui.notice("warn", h("b", "The job would not run now."), h("ul", reasons))
        : ui.notice("good", h("b", "The spec is valid."), " Each auto below is decided when the job starts.");
      editor.ariaInvalid = null;
      patch(verdict, said, memory && memoryCard(memory));
      patch(stored, h("div.card", ui.specListing(spec)));
    },
    refuse,
  );

  function edited(delay) {
    // One key for one text: sending it twice, by a double click or after a lost answer, makes one job.
    key = randomKey();
    draft.write({ title, text: editor.value });
    check(delay);
  }

  async function pick() {
    const body = h("p", "What you have typed is lost.");
    const typed = editor.value.trim() && editor.value !== sources[title];
    if (typed && !(await askToDestroy({ title: "Replace your spec?", body, confirm: "Replace it" }))) {
      picker.value = title;
      return;
    }
    editor.value = sources[(title = picker.value)];
    edited();
  }

  function onsubmit(event) {
    event.preventDefault();
    ui.once(submit, startJob);
  }

  async function startJob() {
    const [text, sent] = [editor.value, key];
    try {
      const section = (await postSpec("specs/check", text)).spec.sweep ? "sweeps" : "jobs";
      const { id } = await postSpec(section, text, { key: sent });
      draft.drop();
      if (!signal.aborted) location.hash = `#/${section}/${id}`;
    } catch (error) {
      refusedKey = sent;
      refuse(error);
      verdict.scrollIntoView({ block: "nearest" });
    }
  }

  ui.setTitle("New job");
  root.append(ui.heading("New job"), h("div.halves", form, h("div.stack", verdict, stored)));
  picker.value = title;
  editor.value = draft.read()?.text ?? sources[title];
  edited();
}
