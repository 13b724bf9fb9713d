// The administrator's page for users, their tokens and their limits.

import { route, send } from "../api.js";
import { ask, askToDestroy } from "../dialogs.js";
import { h } from "../dom.js";
import { bytes, count } from "../format.js";
import { buttonsColumn, listPage } from "../listing.js";
import * as ui from "../widgets.js";

const LIMITS = {
  devices: "Devices",
  queued_jobs: "Queued jobs",
  stored_bytes: "Storage",
  priority: "Highest priority",
};

/** Such as "2 of 4". */
export function used({ usage, limits }, key) {
  const format = key === "stored_bytes" ? bytes : count;
  return format(usage[key]) + (limits[key] == null ? "" : ` of ${format(limits[key])}`);
}

export function usersPage(root, { signal }) {
  const state = (user) => (user.disabled ? ui.badge("disabled", "failed") : ui.badge("active", "succeeded"));
  const change = (user, disabled) => () => send("PATCH", route("users", user.name), { disabled });
  const columns = (action) => [
    { title: "User", kind: "wide", cell: (user) => h("div.title", h("b.name", user.name), state(user)) },
    ...["devices", "queued_jobs", "stored_bytes"].map((key) => ({
      title: LIMITS[key],
      kind: "figure",
      cell: (user) => used(user, key),
    })),
    { title: LIMITS.priority, kind: "figure", cell: (user) => (user.admin ? "any" : (user.limits.priority ?? 0)) },
    buttonsColumn(
      (user) =>
        !user.admin && [
          action("Limits", () => askForLimits(user)),
          action("New token", () => askToReplaceToken(user)),
          user.disabled ? action("Enable", change(user, false)) : action("Disable", change(user, true), "small.danger"),
        ],
    ),
  ];
  const draw = (users, action) => ui.table("Users", columns(action), users, { key: (user) => user.name });
  const tools = (action) => action("New user", askToCreate, "plain");
  listPage(root, { title: "Users", path: "users", tools, draw, signal });
}

const shownLimit = (limits, key) => (limits[key] == null ? "" : (key === "stored_bytes" ? bytes : String)(limits[key]));

function limitFields(limits) {
  const unset = (key) => (key === "priority" ? "0" : "No limit");
  const input = (key) => h("input", { name: key, value: shownLimit(limits, key), placeholder: unset(key) });
  const fields = Object.entries(LIMITS).map(([key, label]) => ui.field(label, input(key)));
  return [h("div.fields", fields), h("small", "Storage takes a size such as 50 GB. An empty field is no limit.")];
}

/** Only those that were edited, as a size is shown rounded. */
function changedLimits(form, limits) {
  const edited = Object.keys(LIMITS).filter((key) => form.get(key).trim() !== shownLimit(limits, key));
  return Object.fromEntries(edited.map((key) => [key, form.get(key).trim() || null]));
}

async function askToCreate() {
  let made;
  const done = await ask({
    title: "New user",
    confirm: "Create",
    body: [ui.field("Name", ui.nameInput("name")), limitFields({})],
    act: async (form) =>
      (made = await send("POST", "users", { name: form.get("name"), limits: changedLimits(form, {}) })),
  });
  if (done) await showToken(made);
}

function askForLimits({ name, limits }) {
  return ask({
    title: `The limits of ${name}`,
    confirm: "Save",
    body: limitFields(limits),
    act: (form) => send("PATCH", route("users", name), { limits: changedLimits(form, limits) }),
  });
}

async function askToReplaceToken({ name }) {
  let changed;
  const done = await askToDestroy({
    title: "Replace this token?",
    body: h("p", "The token that ", h("b", name), " has now stops working at once."),
    confirm: "Replace it",
    act: async () => (changed = await send("POST", route("users", name, "token"))),
  });
  if (done) await showToken(changed);
}

function showToken({ name, token }) {
  const input = h("input.listing", { value: token, readonly: true, onfocus: (event) => event.target.select() });
  const body = ui.field("Token", input, "Copy it now. It is not shown again.");
  return ask({ title: `The token of ${name}`, body, confirm: "Done", dismiss: null });
}
