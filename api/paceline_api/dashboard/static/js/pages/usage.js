// Device-hours, by user, project or device, for the days that are chosen.

import { remember } from "../address.js";
import { readBlob, request, saveBlob } from "../api.js";
import { complain, explain } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { count, sentence } from "../format.js";
import { latestOnly, poll } from "../timing.js";
import * as ui from "../widgets.js";

const REFRESH_SECONDS = 60;
const GROUPS = ["user", "project", "device"];
const HOURS = new Intl.NumberFormat("en-US", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

const hours = (seconds) => (seconds > 0 && seconds < 18 ? "< 0.01" : HOURS.format(seconds / 3600));

/** As a date field has it. Day 0 is the last of the month before. */
function day(monthsAhead, number) {
  const today = new Date();
  return new Date(Date.UTC(today.getFullYear(), today.getMonth() + monthsAhead, number)).toISOString().slice(0, 10);
}

/** The midnight here that begins a day, or one of those after it. */
function midnight(text, later = 0) {
  const moment = new Date(`${text}T00:00`);
  moment.setDate(moment.getDate() + later);
  return moment.toJSON();
}

export function usagePage(root, { me, query, signal }) {
  const dateField = (name) => h("input", { type: "date", value: query.get(name), max: "9000-01-01", onchange: update });
  const [since, until] = [dateField("since"), dateField("until")];
  const box = (name) => h("input", { type: "checkbox", value: name, checked: chosen.includes(name), onchange: update });
  const chosen = query.getAll("by");
  const boxes = GROUPS.map(box);
  const [periods, body] = [h("div"), h("div.stack")];

  function asked() {
    if (!boxes.some((each) => each.checked)) boxes[0].checked = true;
    const by = boxes.filter((each) => each.checked).map((each) => each.value);
    return { by, since: midnight(since.value), until: midnight(until.value, 1) };
  }

  function choosePeriod(days) {
    [since.value, until.value] = days.split(" ");
    update();
  }

  function update() {
    remember({ by: asked().by, since: since.value, until: until.value });
    const choices = [
      [`${day(0, 1)} ${day(1, 0)}`, "This month"],
      [`${day(-1, 1)} ${day(0, 0)}`, "Last month"],
      [" ", "All time"],
    ];
    patch(periods, ui.segments("Period", choices, `${since.value} ${until.value}`, choosePeriod));
    refresh(0.1);
  }

  async function load(own) {
    const { by, ...period } = asked();
    if (since.value && until.value && until.value < since.value)
      return patch(body, ui.notice("warn", "The last day is before the first."));
    const { items } = await request("usage", { query: { by, ...period }, signal: own });
    patch(body, items.length ? table(items, by) : ui.empty("No job ran in this period", "Choose other days."));
  }

  async function save() {
    const name = ["usage", since.value, until.value].filter(Boolean).join("_");
    saveBlob(await request("usage", { query: { ...asked(), format: "csv" }, read: readBlob }), `${name}.csv`);
  }

  const failed = (error) => patch(body, ui.notice("bad", explain(error)));
  const refresh = latestOnly(signal, (own) => poll(REFRESH_SECONDS, own, () => load(own)), failed);
  const whose = me.admin ? "Everyone's jobs" : "Your own jobs, and those of your projects";
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const ticks = boxes.map((each) => h("label.inline", each, sentence(each.value)));
  ui.setTitle("Usage");
  root.append(
    ui.heading("Usage", ui.button("Download CSV", () => save().catch(complain))),
    h(
      "div.toolbar.period",
      periods,
      h("label.inline", "From", since),
      h("label.inline", "To", until),
      h("div.actions", { role: "group", "aria-label": "Group by" }, h("span.muted", "By"), ticks),
    ),
    body,
    h("small", `${whose}, also deleted ones. Both days count in full, in the time zone ${zone}.`),
  );
  update();
}

function table(items, by) {
  const total = items.reduce((sum, item) => sum + item.device_seconds, 0);
  const name = (item, group) => (item[group] == null ? h("span.muted", "No project") : h("span.name", item[group]));
  const share = ({ device_seconds: seconds }) =>
    h("progress", { value: seconds / (total || 1), max: 1, "aria-label": "Share of the total" });
  const columns = [
    ...by.map((group) => ({ title: sentence(group), kind: "owner", cell: (item) => name(item, group) })),
    { title: "Device-hours", kind: "figure", cell: (item) => hours(item.device_seconds) },
    { title: "Jobs", kind: "figure", cell: (item) => count(item.jobs) },
    { title: "Share", kind: "wide", cell: share },
  ];
  return [ui.facts("card.stats", [["Device-hours in all", hours(total)]]), ui.table("Usage", columns, items)];
}
