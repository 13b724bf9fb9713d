// The name, the project and the tags of a job, a sweep or a dataset, and who may change them.

import { all, request, route, send } from "./api.js";
import { ask, complain } from "./dialogs.js";
import { h, patch } from "./dom.js";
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

/**
 * A project's picker, with an offer to share also what the jobs or sweeps with these `ids` read, without which no member
 * could clone them. `shareInputs(form)` takes it up. `itself` is the id that is being shared anyway.
 */
export async function sharingFields(chosen, ids, itself) {
  const [picker, offer] = [await projectField(chosen), h("div.offer")];
  const select = picker.querySelector("select");
  const post = (project, query) =>
    request(route("projects", project, "share"), { method: "POST", query, body: JSON.stringify({ ids }) });
  const names = (items) =>
    h(
      "ul",
      items.map((each) => h("li", h("span.name", each.name), " ", h("small", each.kind))),
    );

  async function look() {
    const project = select.value;
    const { shared, withheld } = project ? await post(project, { dry_run: true }) : { shared: [], withheld: [] };
    if (project !== select.value) return;
    const [own, others] = [shared, withheld].map((items) => items.filter((each) => each.id !== itself));
    const box = h("input", { type: "checkbox", name: "with_inputs", checked: project !== chosen });
    patch(
      offer,
      own.length > 0 && [h("label", box, "Also share what it was made from"), names(own)],
      others.length > 0 && [
        h("small", "These stay unshared, as they are another user's or another project's:"),
        names(others),
      ],
    );
  }

  // A project that the owner has left has nothing to offer.
  select.onchange = () => void look().catch((error) => (error.status === 404 ? patch(offer) : complain(error)));
  select.onchange();
  const shareInputs = (form) => form.has("with_inputs") && form.get("project") && post(form.get("project"));
  return { fields: [picker, offer], shareInputs };
}

/** For a job or a sweep at `path`. `done` is called after a change. */
export function editButton(item, path, done) {
  async function edit() {
    const tags = item.tags.join(", ");
    const sharing = !item.sweep && (await sharingFields(item.project, [item.id], item.id));
    const body = [
      field("Name", h("input", { name: "name", value: item.name, required: true, maxlength: 200 })),
      field("Tags", h("input", { name: "tags", value: tags }), "With commas between them."),
      sharing && sharing.fields,
    ];
    async function act(form) {
      const typed = form.get("tags").split(",");
      await send("PATCH", path, {
        name: form.get("name"),
        ...(form.get("tags") !== tags && { tags: typed.map((tag) => tag.trim()).filter(Boolean) }),
        ...(!item.sweep && { project: form.get("project") || null }),
      });
      if (sharing) await sharing.shareInputs(form);
    }
    if (await ask({ title: "Name, tags and project", confirm: "Save", body, act })) done();
  }
  return button("Edit", () => edit().catch(complain));
}
