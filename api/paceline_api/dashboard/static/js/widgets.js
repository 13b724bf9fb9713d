// Small pieces that several pages share.

import { h } from "./dom.js";
import { ago, bytes, count, duration, moment, plural, sentence } from "./format.js";
import { hasEpochs, trueEpoch } from "./metrics.js";
import { withoutUnset, yamlLines } from "./specs.js";

export const LIVE = ["queued", "running", "stopping"];
export const ENDED = ["succeeded", "failed", "cancelled"];

export const setTitle = (text) => (document.title = `${text} · Paceline`);

export const logo = (size) =>
  h("img", { src: new URL("../icon.svg", import.meta.url), alt: "", width: size, height: size });

export const heading = (title, ...actions) => h("div.heading", h("h1", title), h("div.actions", actions));

export const badge = (word, tone = word) => h(`span.badge.${tone}`, sentence(word));

/** To stand beside a job's state, so that a success with doubts does not look like any other. */
export function warned({ warnings = [] }) {
  const title = warnings.map((each) => each.message).join("\n");
  return warnings.length > 0 && h("span.badge.paused", { title }, plural(warnings.length, "warning"));
}

export const jobLink = (job) => h("a.name", { href: `#/jobs/${job.id}` }, job.name);

export const when = (stamp) => h("time", { datetime: stamp, title: moment(stamp) }, ago(stamp));

/** Run `work`, unless `control` is still at the last. Until its promise settles, the control shows that it is busy. */
export async function once(control, work) {
  if (control.ariaBusy) return;
  control.ariaBusy = "true";
  try {
    await work();
  } finally {
    control.ariaBusy = null;
  }
}

// Quick work is over before the second click of a double click, which may even land on a dialog that the first opened.
function dropSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button.button:not(.pager *)")) return;
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("click", dropSecondClick, { capture: true });

/** `work` returns its promise, if it has one, and the button is busy for so long. */
export const button = (label, work, kind = "plain", more = {}) =>
  h(`button.button.${kind}`, { type: "button", onclick: (event) => once(event.currentTarget, work), ...more }, label);

/** One of a few `[value, text]` choices. */
export function segments(label, choices, chosen, choose) {
  const choice = ([value, text]) =>
    h("button", { type: "button", "aria-pressed": value === chosen, onclick: () => choose(value) }, text);
  return h("div.segments", { role: "group", "aria-label": label }, choices.map(choice));
}

export const field = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));

export const nameInput = (name) => h("input", { name, required: true, maxlength: 64, autocomplete: "off" });

/** For a `select`: one for no choice, and one for each value. The one that is `selected` is always among them. */
export function options(any, values, selected, label = String) {
  const known = selected && !values.includes(selected) ? [...values, selected] : values;
  const option = (value, text) => h("option", { value, "data-key": value, selected: value === selected }, text);
  return [option("", any), known.map((value) => option(value, label(value)))];
}

export const notice = (tone, ...content) => h(`div.notice.${tone}`, content);

/** Why a job or a sweep has failed, or is waiting. */
export function why({ state, reason, error, counts }) {
  if (error)
    return notice("bad", h("b", `Failed: ${error.kind.replaceAll("_", " ")}. `), h("span.text", error.message));
  return reason && notice("warn", h("b", `${sentence(state)}. `), `${sentence(reason)}.`, remedy({ reason, counts }));
}

/** For a job that asks for more devices than there are. A sweep, which has `counts`, cannot be changed. */
export function remedy({ reason, counts }) {
  const most = reason?.match(/^needs .*(?:the cluster has|a pool could make that) (\d+)/)?.[1];
  if (!most) return null;
  const workers = reason.includes("drained") ? "undrain or connect" : "connect";
  if (most === "0") return ` It starts once you ${workers} a worker of that kind, or change resources.accelerator.`;
  const change = `${counts ? "Cancel it and clone" : "Pause it and resume"} it with ${most} or fewer (resources.devices in its spec)`;
  return ` The most that is available is ${most}. ${change}, set resources.min_devices, or ${workers} more workers.`;
}

export const empty = (title, advice, ...actions) =>
  h("div.card.empty", h("h2", title), h("p", advice), actions.length > 0 && h("div.actions", actions));

/** `pairs` are `[term, …description]`. */
export const facts = (kind, pairs) =>
  h(
    `dl.${kind}`,
    pairs.filter(Boolean).map(([term, ...about]) => h("div", h("dt", term), h("dd", about))),
  );

/**
 * A column is `{title, cell(item), kind}`, where `kind` is its cells' class. On a narrow screen each row of a
 * `stacked` table becomes a card, with the titles beside the values.
 */
export function table(label, columns, items, { key, kind = "stacked" } = {}) {
  const shown = columns.filter(Boolean);
  const titled = (column) => (typeof column.title === "string" ? column.title : null);
  const cell = (column, item) => h("td", { class: column.kind, "data-title": titled(column) }, column.cell(item));
  return h(
    "div.card.scrolls",
    h(
      `table.${kind}`,
      { "aria-label": label },
      h(
        "thead",
        h(
          "tr",
          shown.map((column) => h("th", { scope: "col", class: column.kind }, column.title)),
        ),
      ),
      h(
        "tbody",
        items.map((item) =>
          h(
            "tr",
            { "data-key": key?.(item) },
            shown.map((column) => cell(column, item)),
          ),
        ),
      ),
    ),
  );
}

export const unseen = (text) => h("span.unseen", text);

export function progressBar({ state, progress }) {
  // A job that stopped early has succeeded short of its last step.
  const { preparing, step, total_steps: total } = progress;
  const share = preparing ? preparing.done_bytes / preparing.total_bytes : step / (total || Infinity);
  const value = state === "succeeded" ? 1 : share;
  return h(`progress.${state}`, { value, max: 1, "aria-label": "Progress" });
}

export function position(job) {
  const { epoch, step, total_steps: total, preparing } = job.progress;
  if (preparing) {
    const { activity, field, done_bytes: done, total_bytes: size } = preparing;
    return `${activity} ${field}: ${bytes(done)} of ${bytes(size)}`;
  }
  if (hasEpochs(job))
    return total ? `epoch ${count(trueEpoch(job, epoch))} of ${count(job.spec.epochs)}` : "not started";
  if (total) return `${job.kind === "predict" ? "row" : "step"} ${count(step)} of ${count(total)}`;
  if (!job.started_at) return "not started";
  return step ? `step ${count(step)}` : "no steps reported";
}

export const timeLeft = ({ state, progress }) =>
  state === "running" && progress.eta_seconds != null ? duration(progress.eta_seconds) : null;

export function specListing(spec) {
  const line = ({ indent, key, value }) => [indent, h("span.key", `${key}:`), value && ` ${value}`, "\n"];
  return h("pre.listing", yamlLines(withoutUnset(spec)).map(line));
}
