// One job: where it stands, what can be done with it, and a tab for each kind of thing that it has made.

import { remember } from "../../address.js";
import { h, patch } from "../../dom.js";
import { NONE, bytes, count, duration, number, plural, sentence, shellLine, sizes } from "../../format.js";
import { bestOf, direction, hasBest, hasEpochs, headline, modeOf, results, trueEpoch } from "../../metrics.js";
import { labels } from "../../sharing.js";
import { throttled } from "../../timing.js";
import * as ui from "../../widgets.js";
import { actions } from "./actions.js";
import { checkpointsTab } from "./checkpoints.js";
import { curvesTab } from "./curves.js";
import { Feed } from "./feed.js";
import { lineageTab } from "./lineage.js";
import { logsTab } from "./logs.js";
import { notices } from "./notices.js";
import { picturesTab } from "./pictures.js";
import { predictionsTab } from "./predictions.js";
import { eventsTab, specTab } from "./records.js";

// A tab is `(panel, feed, signal) => draw`. It is made when first shown, and drawn while it is in view.
const TABS = {
  curves: curvesTab,
  predictions: predictionsTab,
  pictures: picturesTab,
  completions: picturesTab,
  events: eventsTab,
  logs: logsTab,
  spec: specTab,
  lineage: lineageTab,
  checkpoints: checkpointsTab,
};
const NAMES = Object.keys(TABS);
const REDRAW_SECONDS = 0.25;

export function jobPage(root, { me, path: [id, wanted], signal }) {
  const summary = h("div.stack");
  const tabs = h("div.tabs", { role: "tablist", "aria-label": "Views of the job", onkeydown });
  const panels = new Map();
  const feed = new Feed(id, signal, throttled(REDRAW_SECONDS, signal, draw));
  let current = wanted;
  const shows = () => ({ script: "", predict: "", language_model: "completions" })[feed.job.kind] ?? "pictures";
  const lacks = () => (feed.job.kind === "predict" ? "curves" : "predictions");
  const has = (name) => (TABS[name] === picturesTab ? name === shows() : name !== lacks());
  const names = () => NAMES.filter(has);

  function select(name) {
    current = name;
    remember({}, `/jobs/${id}/${name}`);
    draw();
    tabs.querySelector("[aria-selected=true]").focus();
  }

  function onkeydown(event) {
    const now = names().indexOf(current);
    const to = { ArrowLeft: now - 1, ArrowRight: (now + 1) % names().length, Home: 0, End: -1 }[event.key];
    if (to === undefined || event.altKey) return;
    event.preventDefault();
    select(names().at(to));
  }

  function tab(name) {
    const state = { "aria-selected": name === current, tabindex: name === current ? 0 : -1 };
    return h("button", { type: "button", role: "tab", ...state, onclick: () => select(name) }, sentence(name));
  }

  function draw() {
    const { job } = feed;
    if (!names().includes(current)) current = names()[0];
    ui.setTitle(`${job.name}, ${job.state}`);
    patch(summary, header(job, me, feed), notices(feed), standing(feed), command(job));
    patch(tabs, names().map(tab));
    if (!panels.has(current)) {
      const panel = root.appendChild(h("div.stack", { role: "tabpanel", "aria-label": sentence(current) }));
      panels.set(current, { panel, draw: TABS[current](panel, feed, signal) });
    }
    for (const [name, { panel }] of panels) panel.hidden = name !== current;
    panels.get(current).draw();
  }

  root.append(summary, tabs);
  return feed.follow();
}

function header(job, me, feed) {
  const about = [
    h("code", job.id),
    [job.kind, job.spec.trainer?.method].filter(Boolean).join(", "),
    job.sweep && h("a", { href: `#/sweeps/${job.sweep}` }, "its sweep"),
    job.spec.git && `commit ${job.spec.git.commit.slice(0, 8)}${job.spec.git.dirty ? ", with changes" : ""}`,
    job.spec.predict && h("a", { href: `#/jobs/${job.spec.predict.job}` }, "its model"),
    (me.admin || job.owner !== me.name) && `by ${job.owner}`,
    ui.when(job.created_at),
  ];
  return h(
    "div.heading",
    h(
      "div",
      h(
        "div.title",
        h("h1", job.name),
        h("span", { role: "status" }, ui.badge(job.state)),
        ui.warned(job),
        labels(job),
      ),
      h(
        "p.about",
        about.filter(Boolean).map((each) => h("span", each)),
      ),
    ),
    h("div.actions", actions(job, me, feed)),
  );
}

function command({ spec, packages, image_digest: digest }) {
  const line = shellLine(spec.command);
  const notes = [
    packages.length > 0 && `with ${packages.join(", ")}`,
    spec.image && `in the image ${spec.image}`,
    digest && `at ${digest}`,
  ];
  const versions = notes.map((note) => note && h("span.muted", `\n# ${note}`));
  return line && h("div.card", h("pre.listing.command", { "aria-label": "Command", tabindex: 0 }, line, versions));
}

// The phases that take at least a hundredth of the time, the longest first.
function phases(seconds) {
  const total = Object.values(seconds).reduce((sum, each) => sum + each, 0);
  return Object.entries(seconds)
    .filter(([, each]) => each > total / 100)
    .sort(([, one], [, other]) => other - one)
    .map(([phase, each]) => `${phase}\u00a0${Math.round((100 * each) / total)}%`)
    .join(", ");
}

/** What it asks of its workers, beside devices. */
function needs({ require = {}, max_workers: most, ...amounts }) {
  const asked = [
    ...Object.entries(require).map(([name, values]) => `${name}=${values.join(" or ")}`),
    ...sizes(amounts),
    most && `at most ${plural(most, "worker")}`,
  ].filter(Boolean);
  return asked.length > 0 && h("small", `needs ${asked.join(", ")}`);
}

/** Beside a best, the values of the checkpoint that one would download and of the present, where they differ. */
function score(job, rows) {
  const name = headline(job);
  if (!name) return ["Score", NONE];
  const { value, step, isBest } = bestOf(job, rows, name);
  const others = { "best checkpoint": hasBest(job) ? results(job)[name] : null, latest: job.metrics[name] };
  return [
    isBest ? "Best score" : "Latest score",
    number(value),
    h("small", name, direction(modeOf(job, name)), step != null && `, at step ${count(step)}`),
    Object.entries(others).map(([of, each]) => each != null && each !== value && h("small", `${of} ${number(each)}`)),
  ];
}

function standing({ job, metrics }) {
  const { progress, state } = job;
  const { devices: most, min_devices: fewest } = job.spec.resources;
  const epochs = hasEpochs(job) && h("small", `in ${plural(trueEpoch(job, metrics.length), "epoch")}`);
  const steps = epochs && progress.total_steps && `step ${count(progress.step)} of ${count(progress.total_steps)}`;
  const speed =
    state === "running" && progress.samples_per_second && `${number(progress.samples_per_second, 3)} rows a second`;
  const tokens = speed && progress.tokens_per_second && `${number(progress.tokens_per_second, 3)} tokens a second`;
  const elapsed =
    job.started_at && job.finished_at && duration((new Date(job.finished_at) - new Date(job.started_at)) / 1000);
  const trained = !ui.LIVE.includes(state) && metrics.reduce((sum, item) => sum + item.seconds, 0);
  const placed = job.attempt > 0 && `attempt ${job.attempt}, on ${job.workers.join(", ")}`;
  const spent = progress.seconds && h("small", phases(progress.seconds));
  const peak = progress.peak_memory_bytes?.device ?? progress.peak_memory_bytes?.host;
  const memory = peak && h("small", `peak memory ${bytes(peak)}`);
  return ui.facts("card.stats", [
    ["Progress", sentence(ui.position(job)), ui.progressBar(job), steps && h("small", steps)],
    trained
      ? ["Training time", duration(trained), epochs, spent]
      : [
          elapsed ? "Time taken" : "Time left",
          elapsed || (ui.timeLeft(job) ?? NONE),
          speed && h("small", speed),
          tokens && h("small", tokens),
          spent,
        ],
    job.kind !== "predict" && score(job, metrics),
    [
      "Devices",
      count((fewest && job.ranks) || most),
      fewest && h("small", `elastic, from ${fewest} to ${most}`),
      needs(job.spec.resources),
      placed && h("small", placed),
      memory,
    ],
  ]);
}
