// The name, the project and the tags of a job, a sweep or a dataset, and who may change them.

import { all, send } from "./api.js";
import { ask, complain } from "./dialogs.js";
import { h } from "./dom.js";
import { button, field, options } from "./widgets.js";

export const mayChange = (me, item) => me.admin || item.owner === me.name;

const jobsWith = (filter) => `#/jobs?${new URLSearchParams(filter)}`;

/** Links to the other jobs of its project, and to those with each of its tags. */
export const labels = ({ project, tags = [] }) => [
  project && h("a.label.project", { href: jobsWith({ project }), title: "Project" }, project),
  tags.map((tag) => h("a.label", { href: jobsWith({ tag }), title: "Tag" }, tag)),
];

export async function projectField(chosen) {
  const names = (await all("projects")).map((each) => each.name);
  const picker = h("select", { name: "project" }, options("None: only you", names, chosen));
  return field("Project", picker, "Its members can see it, download it and build on it.");
}

/** For a job or a sweep at `path`. `done` is called after a change. */
export function editButton(item, path, done) {
  async function edit() {
    const tags = item.tags.join(", ");
    const body = [
      field("Name", h("input", { name: "name", value: item.name, required: true, maxlength: 200 })),
      field("Tags", h("input", { name: "tags", value: tags }), "With commas between them."),
      !item.sweep && (await projectField(item.project)),
    ];
    function act(form) {
      const typed = form.get("tags").split(",");
      return send("PATCH", path, {
        name: form.get("name"),
        ...(form.get("tags") !== tags && { tags: typed.map((tag) => tag.trim()).filter(Boolean) }),
        ...(!item.sweep && { project: form.get("project") || null }),
      });
    }
    if (await ask({ title: "Name, tags and project", confirm: "Save", body, act })) done();
  }
  return button("Edit", () => edit().catch(complain));
}
