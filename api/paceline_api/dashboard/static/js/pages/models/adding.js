// Makes a job's checkpoint the next version of a named model.

import { all, request, route, send } from "../../api.js";
import { ask, complain, toast } from "../../dialogs.js";
import { h } from "../../dom.js";
import { count } from "../../format.js";
import * as ui from "../../widgets.js";

const JOBS_OFFERED = 100;

export const modelAddress = (name) => `#/${route("models", name)}`;

/** An input for a name, which suggests those that are `known`. */
export function suggestingField(label, name, known, hint) {
  const input = ui.nameInput(name);
  const choices = known.map((value) => h("option", { value }));
  input.setAttribute("list", "suggestions");
  return [ui.field(label, input, hint), h("datalist", { id: "suggestions" }, choices)];
}

async function modelField() {
  const names = (await all("models")).map((each) => each.name);
  const hint = "A new name makes a new model. Nothing that a version was made from can be deleted.";
  return suggestingField("Model", "name", names, hint);
}

/** `fields` and `given` have `name`, `job` and perhaps `checkpoint` between them. */
function askToAdd(title, fields, given) {
  async function act(form) {
    const { name, note, ...source } = { ...Object.fromEntries(form), ...given };
    const body = { ...source, note: note.trim() || null };
    const { model, version } = await send("POST", route("models", name.trim(), "versions"), body);
    toast(`It is version ${version} of ${model}.`);
    location.hash = modelAddress(model);
  }
  const note = ui.field("Note", h("input", { name: "note", maxlength: 200, autocomplete: "off" }));
  return ask({ title, confirm: "Add the version", body: [fields, note], act });
}

/** For a job's page. */
export function addButton(job) {
  async function askForModel() {
    const checkpoints = (await all(`jobs/${job.id}/checkpoints`)).reverse();
    if (!checkpoints.length) return toast("The job has no checkpoint yet.", "warn");
    const option = ({ id, step, best }) =>
      h("option", { value: id, selected: best }, `Step ${count(step)}${best ? ", the best" : ""}`);
    const picker = ui.field("Checkpoint", h("select", { name: "checkpoint" }, checkpoints.map(option)));
    return askToAdd("Add to a model", [await modelField(), checkpoints.length > 1 && picker], { job: job.id });
  }
  return job.started_at && job.kind !== "predict" && ui.button("Add to a model", () => askForModel().catch(complain));
}

/** For the pages of models. Without a model, its name is asked for too. */
export async function askForJob({ name, project } = {}) {
  const { items: jobs } = await request("jobs", { query: { state: "succeeded", project, limit: JOBS_OFFERED } });
  const names = new Map(jobs.filter((each) => each.kind !== "predict").map((each) => [each.id, each.name]));
  const choices = ui.options("Choose…", [...names.keys()], null, (id) => `${names.get(id)} (${id})`);
  const hint = "Its best checkpoint is added. For another, or for an older job, use Add to a model on the job's page.";
  const picker = ui.field("Job", h("select", { name: "job", required: true }, choices), hint);
  if (name) return askToAdd(`New version of ${name}`, picker, { name });
  return askToAdd("Add a job to a model", [await modelField(), picker]);
}
