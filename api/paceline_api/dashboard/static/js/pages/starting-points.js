// The spec that the editor begins with, when its address names a job, a sweep or a dataset.

import { request, route } from "../api.js";
import { CHAT_MODEL, ENCODER } from "../examples.js";
import { toYaml } from "../specs.js";

const NOTES = [
  ["chosen", "It learns only the chosen answers. For DPO, see docs/recipes.md."],
  ["prompt", "With no answers, it learns to write such prompts. For GRPO, see docs/recipes.md."],
];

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
  if (query.has("predict")) {
    const spec = predictionSpec(await get("jobs", query.get("predict")), dataset, query.getAll("keep"));
    const note = spec.project ? "The project's members will see the predictions." : "The predictions are private.";
    return { title: `Predictions for ${dataset.name}`, text: `# ${note}\n${toYaml(spec)}` };
  }
  const { note = "A guess from the dataset's contents.", ...guess } = suiting(dataset, Object.fromEntries(query));
  const spec = { name: dataset.name, ...guess, ...(dataset.project && { project: dataset.project }) };
  return { title: `The dataset ${dataset.name}`, text: `# ${note}\n${toYaml(spec)}` };
}

/** Predictions tell of both the model and the data, so they are shared only where both are. */
export function predictionSpec(job, dataset, keep) {
  const shared = dataset.project && dataset.project === job.project && { project: job.project };
  return { predict: { job: job.id, checkpoint: "best", data: dataset.id, keep }, ...shared };
}

const column = ({ columns }, name) => columns?.find((each) => each.trim().toLowerCase() === name);
const isLabelled = (dataset) => ["label", "labels", "class", "target"].some((name) => column(dataset, name));

/** Plain text is stored as a table, whose columns are then only the words of its first line. */
export const isProse = (dataset) =>
  dataset.form === "table" &&
  dataset.files.every((file) => /\.(txt|text|md)(\.\w+)?$/i.test(file.name)) &&
  (dataset.columns?.length < 2 || dataset.columns?.some((name) => /[.!?]$/.test(name) || name.split(" ").length > 4));

/** If its files are in a form that a language model reads, what its spec's `data` must add. */
export function languageData(dataset) {
  const find = (name) => column(dataset, name);
  const has = (...names) => names.every(find);
  const isAlone = (name) => dataset.columns?.length === 1 && has(name);
  if (has("prompt", "chosen", "rejected")) return { text: find("prompt"), target: find("chosen") };
  if (has("chosen", "rejected")) return { text: find("chosen") };
  if (isAlone("prompt")) return { text: find("prompt") };
  const isChat = ["messages", "conversations", "conversation"].some(find) && !isLabelled(dataset);
  const isPaired = has("prompt", "completion") || has("instruction", "output") || has("instruction", "response");
  return isChat || isPaired || isAlone("text") || isProse(dataset) ? {} : null;
}

function suiting(dataset, { learn, text, target }) {
  const { id: train, form, arrays } = dataset;
  if (form === "vrplib") return { trainer: { kind: "routing" }, data: { validation: train }, epochs: 10 };
  const named = { ...(text && { text }), ...(target && { target }) };
  const written = learn === "write" ? named : !learn && !target && languageData(dataset);
  if (written) {
    const learnt = (written.target ?? written.text ?? "").trim().toLowerCase();
    return {
      note: new Map(NOTES).get(learnt) ?? "Fine-tunes a small model. Any causal language model can take its place.",
      trainer: { kind: "language_model", network: { pretrained: CHAT_MODEL, lora: { rank: 8 } } },
      data: { train, ...written },
    };
  }
  if (learn === "read")
    return { trainer: { kind: "supervised", network: { pretrained: ENCODER } }, data: { train, ...named } };
  const kind = Object.keys(arrays ?? {}).some((name) => /^rewards?$/i.test(name)) ? "off_policy" : "supervised";
  return { trainer: { kind }, data: { train, ...named }, ...(form !== "table" && { epochs: 10 }) };
}
