// Asks what to predict for with a job's model, and goes on to the editor.

import { all, postSpec } from "../../api.js";
import { ask } from "../../dialogs.js";
import { h } from "../../dom.js";
import { field, options } from "../../widgets.js";
import { columnChecks } from "../columns.js";
import { predictionSpec } from "../starting-points.js";

export async function askForRows(job) {
  const usable = (await all("datasets")).filter((each) => !["code", "model", "vrplib"].includes(each.form));
  const datasets = new Map(usable.map((each) => [each.id, each]));
  const label = (id) => `${datasets.get(id).name}, version ${datasets.get(id).version}`;
  const columns = h("div.stack");
  let kept = new Set();

  function onchange({ target }) {
    const dataset = datasets.get(target.value);
    const names = dataset?.columns ?? dataset?.shards?.columns ?? [];
    kept = new Set(names.filter((name) => kept.has(name)));
    const shown = names.length ? [h("b", "Columns to copy beside the predictions"), ...columnChecks(names, kept)] : [];
    columns.replaceChildren(...shown);
  }

  const picker = h(
    "select",
    { name: "data", required: true, onchange },
    options("Choose…", [...datasets.keys()], null, label),
  );
  return ask({
    title: "Predict with this model",
    confirm: "Continue",
    body: [
      field("Dataset", picker, "If it has the target, the predictions are scored. Upload one under Datasets."),
      columns,
    ],
    async act() {
      await postSpec("specs/check", JSON.stringify(predictionSpec(job, datasets.get(picker.value), [...kept])));
      const query = [["predict", job.id], ["dataset", picker.value], ...[...kept].map((name) => ["keep", name])];
      location.hash = `#/new?${new URLSearchParams(query)}`;
    },
  });
}
