// The bar at the top: the sections, and the user's own panel.

import { request } from "./api.js";
import { complain } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { count, sentence } from "./format.js";
import { used } from "./pages/users.js";
import { signOut } from "./session.js";
import { THEMES, setTheme, theme } from "./theme.js";
import { button, facts, logo, segments } from "./widgets.js";

const SECTIONS = ["jobs", "models", "datasets", "projects", "workers", "usage"];
const ADMIN_SECTIONS = ["users", "channels"];

const bar = document.getElementById("bar");

export function drawBar(me, section) {
  bar.hidden = !me;
  if (!me) return patch(bar);
  const redraw = (user = me) => bar.hidden || drawBar(user, section);
  const link = (name) =>
    h("a", { href: `#/${name}`, "aria-current": name === section ? "page" : null }, sentence(name));
  const ontoggle = (event) => event.newState === "open" && request("me").then(redraw, complain);
  patch(
    bar,
    h("a.brand", { href: "#/jobs" }, logo(26), "Paceline"),
    h("nav", { "aria-label": "Sections" }, SECTIONS.map(link), me.admin && ADMIN_SECTIONS.map(link)),
    h("a.button.primary", { href: "#/new" }, "New job"),
    h("button.button.user", { type: "button", popovertarget: "account" }, h("span", me.name)),
    h("div.card", { id: "account", popover: "auto", ontoggle }, account(me, redraw)),
  );
}

function account(me, redraw) {
  const { name, admin, limits } = me;
  function choose(chosen) {
    setTheme(chosen);
    redraw();
  }
  return h(
    "div.stack",
    h("div", h("h2", name), admin && h("small", "The administrator, who sees every user's work.")),
    facts("usage", [
      ["Devices in use", used(me, "devices")],
      ["Queued jobs", used(me, "queued_jobs")],
      ["Stored", used(me, "stored_bytes")],
      limits.priority != null && ["Highest priority", count(limits.priority)],
    ]),
    segments(
      "Theme",
      THEMES.map((each) => [each, sentence(each)]),
      theme(),
      choose,
    ),
    h(
      "div.actions",
      h("a", { href: "docs" }, "API reference"),
      button("Sign out", () => signOut()),
    ),
  );
}
