// The tabs that only list what the feed holds.

import { saveBlob } from "../../api.js";
import { h, patch } from "../../dom.js";
import { count, moment } from "../../format.js";
import { inline, toYaml } from "../../specs.js";
import { badge, button, specListing, table } from "../../widgets.js";

const TONES = {
  started: "running",
  succeeded: "succeeded",
  failed: "failed",
  checkpoint_damaged: "failed",
  paused: "paused",
  preempted: "paused",
  retrying: "paused",
};

function toneOf(kind, { warnings }) {
  if (Object.hasOwn(TONES, kind)) return TONES[kind];
  return warnings.some((each) => each.kind === kind) ? "paused" : "queued";
}

const columns = (job) => [
  { title: "Time", kind: "tight", cell: (event) => h("time", { datetime: event.time }, moment(event.time)) },
  { title: "Step", kind: "figure", cell: (event) => count(event.step) },
  { title: "Event", kind: "tight", cell: ({ kind }) => badge(kind.replaceAll("_", " "), toneOf(kind, job)) },
  { title: "What happened", kind: "wide", cell: (event) => h("span.text", event.message) },
];

export function eventsTab(panel, feed) {
  let drawn = null;
  return () => {
    if (drawn === feed.events.length) return;
    patch(panel, table("Events", columns(feed.job), feed.events.toReversed(), { key: (event) => event.number }));
    drawn = feed.events.length;
  };
}

const DECIDED = [
  { title: "Field", kind: "tight", cell: ([path]) => h("code", path) },
  { title: "Decided", cell: ([, { value }]) => h("code", value === null ? "none" : inline(value)) },
  { title: "Why", cell: ([, { reason }]) => h("span.text", reason) },
];

export function specTab(panel, feed) {
  const save = () => saveBlob(new Blob([toYaml(feed.job.spec)]), `${feed.job.id}.yaml`);
  return () =>
    patch(
      panel,
      h(
        "div.toolbar",
        h("p.muted", "What the job runs. An auto is yet to be decided, and fields that are not set are not shown."),
        h("div.actions", button("Download YAML", save, "small")),
      ),
      Object.keys(feed.job.decided).length > 0 &&
        table("What was decided", DECIDED, Object.entries(feed.job.decided), { key: ([path]) => path }),
      h("div.card", specListing(feed.job.spec)),
    );
}
