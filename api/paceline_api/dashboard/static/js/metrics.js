// Which metrics matter most, and which belong in one chart.

const SCORES = [
  "accuracy",
  "probe_accuracy",
  "return",
  "cost",
  "rmse",
  "reconstruction_mse",
  "loss",
  "sample_distance",
];
const HOUSEKEEPING = /(^|\/)(lr|skipped|rested|beta|epsilon|episodes|environment_steps|baseline_weight)$|grad_norm$/;

export const SPLITS = ["train", "val", "test", "val_batch"];

/** `val/loss` is the quantity `loss` of the split `val`. A name of the user's own may have no split. */
export function parts(name) {
  const [split, ...rest] = name.split("/");
  return SPLITS.includes(split) && rest.length ? { split, quantity: rest.join("/") } : { split: null, quantity: name };
}

function rank(name) {
  const { split, quantity } = parts(name);
  if (HOUSEKEEPING.test(name)) return 1000;
  return (SCORES.includes(quantity) ? SCORES.indexOf(quantity) : 50) + (split === "val" ? 0 : 100);
}

/** The scores on validation data first, and rates and norms last. */
export const byImportance = (names) => [...names].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));

/** Whether the job counts epochs. One that does not has only steps. */
export const hasEpochs = (job) => job.spec.epochs != null;

const watched = (job) => job.spec.best?.metric ?? (job.kind === "script" ? "val/loss" : undefined);

/** A script's best checkpoint is only its latest, unless it has a value of the metric that ranks them. */
export const hasBest = (job) =>
  hasEpochs(job) ? Object.keys(job.best_metrics).length > 0 : job.best_metrics[watched(job)] != null;

/** The values of the best checkpoint, which is also the one that is tested; until there is one, the latest. */
export function results(job) {
  const tested = Object.entries(job.metrics).filter(([name]) => parts(name).split === "test");
  return hasBest(job) ? { ...Object.fromEntries(tested), ...job.best_metrics } : job.metrics;
}

/** The name of the one metric that says best how a job is doing. */
export function headline(job) {
  const [chosen, values] = [watched(job), results(job)];
  return Object.hasOwn(values, chosen) ? chosen : byImportance(Object.keys(values))[0];
}
