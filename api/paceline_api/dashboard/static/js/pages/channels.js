// The administrator's page for the channels that notifications go to.

import { route, send } from "../api.js";
import { ask, askToDestroy, toast } from "../dialogs.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { buttonsColumn, listPage } from "../listing.js";
import * as ui from "../widgets.js";

export function channelsPage(root, { signal }) {
  const test = ({ name }) => send("POST", route("channels", name, "test")).then(() => toast(`Delivered to ${name}.`));
  const address = ({ url, error }) => [
    h("code.text", url),
    error && h("div", ui.badge("failing", "failed"), h("small.text", error)),
  ];
  const columns = (action) => [
    { title: "Channel", kind: "lead", cell: (channel) => h("b.name", channel.name) },
    { title: "Goes to", kind: "wide", cell: address },
    { title: "Waiting", kind: "figure", cell: (channel) => count(channel.waiting) },
    buttonsColumn((channel) => [
      action("Test", () => test(channel)),
      action("Change", () => askForUrl(channel.name)),
      action("Delete", () => askToDelete(channel), "small.danger"),
    ]),
  ];
  const advice = ["A spec with ", h("code", "notify: NAME"), " tells that channel when its job ends."];
  const draw = (channels, action) =>
    channels.length
      ? ui.table("Channels", columns(action), channels, { key: (channel) => channel.name })
      : ui.empty("No channels yet", advice);
  const tools = (action) => action("New channel", () => askForUrl(), "plain");
  listPage(root, { title: "Channels", path: "channels", tools, draw, signal });
}

function askForUrl(name) {
  const url = h("input", { name: "url", required: true, autocomplete: "off", spellcheck: "false" });
  return ask({
    title: name ? `The URL of ${name}` : "New channel",
    confirm: name ? "Save" : "Create",
    body: [
      !name && ui.field("Name", ui.nameInput("name")),
      ui.field("Apprise URL", url, "Such as slack://TOKEN/#runs, mailtos://user:password@host or jsons://host/path."),
    ],
    act: (form) => send(name ? "PUT" : "POST", name ? route("channels", name) : "channels", Object.fromEntries(form)),
  });
}

function askToDelete({ name }) {
  return askToDestroy({
    title: "Delete this channel?",
    body: h("p", "Jobs that name ", h("b", name), " go on, and tell nobody."),
    confirm: "Delete",
    act: () => send("DELETE", route("channels", name)),
  });
}
