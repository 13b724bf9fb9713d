import { route, send } from "../api.js";
import { ask, askToDestroy } from "../dialogs.js";
import { h } from "../dom.js";
import { listPage } from "../listing.js";
import { mayChange } from "../sharing.js";
import * as ui from "../widgets.js";

export function projectsPage(root, { me, signal }) {
  const advice = "A project's members see, compare, download and clone its jobs, sweeps and datasets.";
  const draw = (projects, action) =>
    projects.length
      ? projects.map((project) => card(project, me, action))
      : ui.empty("No projects yet", advice, action("New project", askToCreate, "primary"));
  const tools = (action) => action("New project", askToCreate, "plain");
  listPage(root, { title: "Projects", path: "projects", tools, draw, signal });
}

function card(project, me, action) {
  const { name, owner, members } = project;
  const member = (user) =>
    h(
      "li",
      h("span.name", user),
      user === owner
        ? h("small", "owner")
        : (user === me.name || mayChange(me, project)) &&
            action(user === me.name ? "Leave" : "Remove", () => askToRemove(name, user), "small.danger"),
    );
  const buttons = [
    h("a.button.small", { href: `#/jobs?${new URLSearchParams({ project: name })}` }, "Jobs"),
    mayChange(me, project) && [
      action("Add a member", () => askToAdd(name)),
      action("Delete", () => askToDelete(name), "small.danger"),
    ],
  ];
  return h(
    "section.card.padded.stack",
    { "data-key": name, "aria-label": name },
    h("div.heading", h("h2", name), h("div.actions", buttons)),
    h("ul.members", members.map(member)),
  );
}

function askToCreate() {
  return ask({
    title: "New project",
    confirm: "Create",
    body: ui.field("Name", ui.nameInput("name"), "A job joins it with project: NAME in its spec."),
    act: (form) => send("POST", "projects", { name: form.get("name") }),
  });
}

function askToAdd(project) {
  return ask({
    title: "Add a member",
    confirm: "Add",
    body: ui.field("User", ui.nameInput("name"), "They will see all that is in the project."),
    act: (form) => send("PUT", route("projects", project, "members", form.get("name").trim())),
  });
}

function askToRemove(project, user) {
  return askToDestroy({
    title: "End this membership?",
    body: h("p", h("b", user), " loses access to others' work in ", h("b", project), " at once."),
    confirm: "End it",
    act: () => send("DELETE", route("projects", project, "members", user)),
  });
}

function askToDelete(project) {
  return askToDestroy({
    title: "Delete this project?",
    body: h("p", "What is in ", h("b", project), " stays, and becomes private to its owner."),
    confirm: "Delete",
    act: () => send("DELETE", route("projects", project)),
  });
}
