// One job: where it stands, what can be done with it, and a tab for each kind of thing that it has made.

import { remember } from "../../address.js";
import { h, patch } from "../../dom.js";
import { sentence, shellLine } from "../../format.js";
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
import { systemTab, trackerLinks } from "./system.js";
import { standing } from "./standing.js";

// A tab is `(panel, feed, signal) => draw`. It is made when first shown, and drawn while it is in view.
const TABS = {
  curves: curvesTab,
  predictions: predictionsTab,
  pictures: picturesTab,
  completions: picturesTab,
  system: systemTab,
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
    ...trackerLinks(job),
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
