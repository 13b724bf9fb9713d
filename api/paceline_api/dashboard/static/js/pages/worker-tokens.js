// The administrator's page for the tokens with which workers and pools join.

import { all, route, send } from "../api.js";
import { ask, askToDestroy } from "../dialogs.js";
import { h } from "../dom.js";
import { count, plural, shellWord } from "../format.js";
import { buttonsColumn, listPage } from "../listing.js";
import * as ui from "../widgets.js";

export function workerTokensPage(root, { signal }) {
  const columns = (action) => [
    { title: "Token", kind: "lead", cell: (token) => h("b.name", token.name) },
    { title: "Its workers run", kind: "wide", cell: reach },
    { title: "Workers", kind: "figure", cell: (token) => count(token.workers) },
    { title: "Created", kind: "figure", cell: (token) => ui.when(token.created_at) },
    buttonsColumn((token) => action("Revoke", () => askToRevoke(token), "small.danger")),
  ];
  const draw = (tokens, action) =>
    tokens.length
      ? ui.table("Worker tokens", columns(action), tokens, { key: (token) => token.name })
      : ui.empty("No worker tokens yet", "With a token and this service's address, any machine can join as a worker.");
  const tools = (action) => action("New token", askToCreate, "plain");
  listPage(root, { title: "Worker tokens", path: "worker-tokens", tools, draw, signal });
}

function reach({ projects }) {
  if (!projects?.length) return projects ? "No job, as its projects were deleted" : "Any job";
  return h("div.labels", projects.map((name) => h("span.label.project", name)));
}

async function askToCreate() {
  const tick = ({ name }) => h("li", h("label", h("input", { type: "checkbox", name: "project", value: name }), name));
  const projects = await all("projects");
  let made;
  const done = await ask({
    title: "New worker token",
    confirm: "Create",
    body: [
      ui.field("Name", ui.nameInput("name"), "Such as that of the site. Any number of machines may share a token."),
      projects.length > 0 &&
        h(
          "div.field",
          { role: "group", "aria-label": "Projects" },
          h("span", "Only for these projects"),
          h("ul.columns", projects.map(tick)),
          h("small", "With none, its workers run any job, and so get any job's data and secrets."),
        ),
    ],
    async act(form) {
      const ticked = form.getAll("project");
      made = await send("POST", "worker-tokens", { name: form.get("name"), projects: ticked.length ? ticked : null });
    },
  });
  if (done) await showCommand(made);
}

function showCommand({ name, token }) {
  const url = new URL(".", location.href).href.slice(0, -1);
  const command = `PACELINE_URL=${shellWord(url)} \\\nPACELINE_WORKER_TOKEN=${token} \\\npaceline worker`;
  const select = (event) => event.target.select();
  const text = h("textarea.listing.joining", { readonly: true, rows: 5, onfocus: select }, command);
  const isLoopback = /^(localhost|127\.[\d.]+|\[::1\])$/.test(location.hostname);
  const body = [
    ui.field("Run this on the machine", text, "Copy it now. The token is not shown again."),
    isLoopback && ui.notice("warn", "On another machine, use an address at which that machine reaches this service."),
  ];
  return ask({ title: `The token ${name}`, body, confirm: "Done", dismiss: null });
}

function askToRevoke({ name, workers }) {
  const cutOff = workers > 0 && ` This cuts off ${plural(workers, "worker")}, whose jobs move to others.`;
  return askToDestroy({
    title: "Revoke this token?",
    body: h("p", "The token ", h("b", name), " stops working at once, for workers and for pools.", cutOff),
    confirm: "Revoke",
    act: () => send("DELETE", route("worker-tokens", name)),
  });
}
