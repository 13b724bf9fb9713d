// The spec that the editor begins with, when its address names a job, a sweep or a dataset.

import { request, route } from "../api.js";
import { toYaml } from "../specs.js";

/** `{title, text}`, or nothing for the plain editor. */
export async function startingPoint(query, signal) {
  const get = (...parts) => request(route(...parts), { signal });
  if (query.has("clone")) {
    const id = query.get("clone");
    const spec = id.startsWith("sweep-") ? (await get("sweeps", id)).spec : (await get("jobs", id, "spec")).given;
    return { title: `A clone of ${spec.name}`, text: `# A clone of ${id}.\n${toYaml(spec)}` };
  }
  if (!query.has("dataset")) return null;
  const dataset = await get("datasets", query.get("dataset"));
  const shared = dataset.project && { project: dataset.project };
  if (query.has("predict")) {
    const spec = { predict: { job: query.get("predict"), checkpoint: "best", data: dataset.id, keep: [] }, ...shared };
    return { title: `Predictions for ${dataset.name}`, text: `# List in keep the columns to copy.\n${toYaml(spec)}` };
  }
  const spec = { name: dataset.name, ...suiting(dataset, query.get("target")), ...shared };
  return { title: `The dataset ${dataset.name}`, text: `# A guess from the dataset's contents.\n${toYaml(spec)}` };
}

function suiting({ id, form, arrays }, target) {
  if (form === "vrplib") return { trainer: { kind: "routing" }, data: { validation: id }, epochs: 10 };
  const kind = Object.keys(arrays ?? {}).some((name) => /^rewards?$/i.test(name)) ? "off_policy" : "supervised";
  return { trainer: { kind }, data: { train: id, ...(target && { target }) }, ...(form !== "table" && { epochs: 10 }) };
}
