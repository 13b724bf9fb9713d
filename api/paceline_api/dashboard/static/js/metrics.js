// Which metrics matter most, and which belong in one chart.

import { h } from "./dom.js";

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
const HOUSEKEEPING =
  /(^|\/)(lr|learning_rate|epoch|step|skipped|rested|beta|epsilon|episodes|environment_steps|baseline_weight)$|grad_norm$/;
// As scripts name them: `eval_loss`, `Accuracy/val`, `train-loss`.
const VALIDATION = /(^|[^a-z])(val|valid|validation|eval|dev)([^a-z]|$)/i;
const TRAINING = /(^|[^a-z])train(ing)?([^a-z]|$)/i;

export const SPLITS = ["train", "val", "test", "val_batch"];

/** `val/loss` is the quantity `loss` of the split `val`. A name of the user's own may have no split. */
export function parts(name) {
  const [split, ...rest] = name.split("/");
  return SPLITS.includes(split) && rest.length ? { split, quantity: rest.join("/") } : { split: null, quantity: name };
}

function rank(name) {
  const { split, quantity } = parts(name);
  if (HOUSEKEEPING.test(name)) return 1000;
  const place = SCORES.indexOf(quantity.replace(VALIDATION, "").toLowerCase());
  return (place < 0 ? 50 : place) + ((split ? split === "val" : VALIDATION.test(name)) ? 0 : 100);
}

/** The scores on validation data first, and rates and norms last. */
export const byImportance = (names) => [...names].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));

/** Whether the job counts epochs. One that does not has only steps. */
export const hasEpochs = (job) => job.spec.epochs != null;

/** Epochs are numbered from 1, so the last of 6.5 is the seventh, and yet it ends at 6.5. */
export const trueEpoch = ({ spec }, epoch) => (epoch > spec.epochs ? spec.epochs : epoch);

export const atTrueEpochs = (job, rows) =>
  job.spec.epochs % 1 ? rows.map((row) => ({ ...row, epoch: trueEpoch(job, row.epoch) })) : rows;

/** The metric that picks its best checkpoint, if the spec names it. */
export const watched = (job) => job.spec.best?.metric ?? (job.kind === "script" ? "val/loss" : undefined);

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
  const names = Object.keys({ ...job.metrics, ...job.best_metrics }).filter((name) => !HOUSEKEEPING.test(name));
  // What a trainer picks its checkpoints by, such as a Brier score, may be nothing that its user would go by.
  if (!job.decided.best && names.includes(watched(job))) return watched(job);
  const directed = names.filter((name) => modeOf(job, name));
  return byImportance(directed.length ? directed : names)[0];
}

/** `min` or `max`, where the spec or the metric's name tells which is better. */
export const modeOf = (job, name) => (Object.hasOwn(job.modes, name) ? job.modes[name] : null);

const ARROWS = { min: ["↓", "Lower is better"], max: ["↑", "Higher is better"] };

/** To follow a metric's name. */
export const direction = (mode) => mode && h("span.direction", { title: ARROWS[mode][1] }, `\u00a0${ARROWS[mode][0]}`);

/** Whether it scores the model, and not the training. */
export function isScore(job, name) {
  const { split } = parts(name);
  if (split) return ["val", "test"].includes(split);
  return Boolean(modeOf(job, name)) && !TRAINING.test(name);
}

/**
 * `{value, isBest, step}`. A trainer's best is that of its best checkpoint. A script may not have saved its best model,
 * so its best is read from its `rows` of metrics. With no best, the value is the latest.
 */
export function bestOf(job, rows, name) {
  const sign = !hasEpochs(job) && { min: -1, max: 1 }[modeOf(job, name)];
  let best = null;
  for (const { step, values } of sign ? rows : []) {
    const value = values[name];
    if (value != null && (!best || sign * (value - best.value) > 0)) best = { value, step, isBest: true };
  }
  return best ?? (hasEpochs(job) ? { value: results(job)[name], isBest: hasBest(job) } : { value: job.metrics[name] });
}
