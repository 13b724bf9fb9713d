// What a job was made from and what was made from it, as a graph of three columns.

import { download, request } from "../../api.js";
import { complain } from "../../dialogs.js";
import { h, patch } from "../../dom.js";
import { bytes, plural } from "../../format.js";
import { latestOnly, poll } from "../../timing.js";
import * as ui from "../../widgets.js";
import { modelAddress } from "../models/adding.js";

const REFRESH_SECONDS = 3;
const CHILDREN_SHOWN = 8;

const jobName = ({ id, name }) =>
  h("a.name", { href: id.startsWith("sweep-") ? `#/sweeps/${id}` : `#/jobs/${id}/lineage` }, name);

const node = (tag, role, title, ...notes) =>
  h(`${tag}.node`, h("small", role), h("div.title", title), notes.filter(Boolean).length > 0 && h("small", notes));

function parentNode(parent) {
  const { kind, field, id, name, available, state, size, sha256, replaced } = parent;
  const role = replaced ? `${field}, until it was replaced` : field.replace(/^after\.\d+$/, "after");
  if (!name) return h("li", node("div.hidden", role, h("code", id), "Deleted, or not shared with you"));
  if (kind === "job") return h("li", node("div", role, [jobName(parent), ui.badge(state)]));
  const save = () => download(`datasets/${id}/archive`, complain);
  const offer = available && size != null && ui.button("Download", save, "small", { title: `${id}, ${bytes(size)}` });
  const hash = sha256 && h("code", { title: `SHA-256 ${sha256}` }, sha256.slice(0, 12));
  return h("li", node("div", role, [h("span.name", name), offer], hash));
}

const childNode = (child) =>
  h("li", node("div", `as ${child.fields.join(", ")}`, [jobName(child), ui.badge(child.state)]));

function versionNode({ model, version, aliases }) {
  const link = h("a.name", { href: modelAddress(model) }, `${model}, version ${version}`);
  const badges = aliases.map((alias) => h("span.alias", alias));
  return h("li", node("div", "model", [link, h("div.labels", badges)]));
}

export function lineageTab(panel, feed, signal) {
  let found = null;
  let all = false;

  function draw() {
    if (!found) return;
    const { parents, children, child_count: total, models } = found;
    const shown = all ? children : children.slice(0, CHILDREN_SHOWN);
    const more = `And ${plural(total - shown.length, "earlier job")}`;
    const showAll = () => ((all = true), draw());
    const made = [
      ...models.map(versionNode),
      ...shown.map(childNode),
      total > shown.length && h("li", h("div.node.hidden", all ? more : ui.button(more, showAll, "small"))),
    ].filter(Boolean);
    patch(
      panel,
      h(
        "div.card.padded.lineage",
        parents.length > 0 && h("ul.parents", { "aria-label": "Made from" }, parents.map(parentNode)),
        node("div.itself", "this job", [h("span.name", feed.job.name), ui.badge(feed.job.state)]),
        made.length > 0 && h("ul.children", { "aria-label": "Made from it" }, made),
      ),
    );
  }

  // Children come and go with no change to this job, so its feed cannot say when to look.
  async function load(own) {
    if (panel.hidden && found) return;
    found = await request(`${feed.path}/lineage`, { signal: own });
    draw();
  }

  latestOnly(signal, (own) => poll(REFRESH_SECONDS, own, () => load(own)), complain)();
  return draw;
}
