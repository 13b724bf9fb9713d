// The places at which a job was interrupted, as dashed lines across its curves.

import uPlot from "../../vendor/uplot/uPlot.esm.js";

const LABELS = {
  paused: "paused",
  retrying: "recovered",
  resizing: "resized",
  requeued: "preempted",
  handed_back: "moved",
  changed: "changed",
  resumed: "resumed",
};

/**
 * `{step, label}` for each break in training, named by its first event. It stands at the step from which training went
 * on, as a lost attempt is known only by its last report, which may be from before or after its last checkpoint.
 * Those from which it began again at step 0 share one mark, and a break before its first start has none.
 */
export function interruptions(events) {
  const marks = [];
  let [open, hasStarted] = [null, false];
  for (const { kind, step, message } of events) {
    if (hasStarted && !open && Object.hasOwn(LABELS, kind)) marks.push((open = { step, label: LABELS[kind] }));
    if (open && kind === "resized") open.label += `, ranks: ${message.match(/\d+/)[0]}`;
    if (kind === "restarted" && marks.length) Object.assign(marks.at(-1), { step, label: "restarted" });
    if (kind === "started") {
      if (open) Object.assign(open, { step, restarts: !step });
      [open, hasStarted] = [null, true];
    }
  }
  const restarts = marks.filter((mark) => mark.restarts).length;
  const first = { step: 0, label: restarts > 1 ? `restarted ${restarts} times` : "restarted" };
  const later = marks.filter((mark) => !mark.restarts && (mark.step || mark.label === "restarted"));
  return [...(restarts ? [first] : []), ...later].sort((a, b) => a.step - b.step);
}

export function drawMarks(plot, marks, ink, font) {
  const { ctx, bbox, scales } = plot;
  const pixel = uPlot.pxRatio;
  let labelledTo = -Infinity;
  ctx.save();
  ctx.font = font.replace(/^\d+/, (size) => size * pixel);
  Object.assign(ctx, {
    strokeStyle: ink.text,
    fillStyle: ink.text,
    lineWidth: pixel,
    textAlign: "left",
    textBaseline: "bottom",
  });
  ctx.setLineDash([4 * pixel, 3 * pixel]);
  for (const { x, label } of marks.filter((mark) => mark.x >= scales.x.min && mark.x <= scales.x.max)) {
    const at = Math.round(plot.valToPos(x, "x", true)) + 0.5;
    ctx.beginPath();
    ctx.moveTo(at, bbox.top);
    ctx.lineTo(at, bbox.top + bbox.height);
    ctx.stroke();
    const { width } = ctx.measureText(label);
    const left = Math.max(0, Math.min(at - width / 2, ctx.canvas.width - width));
    if (left < labelledTo + 6 * pixel) continue;
    ctx.fillText(label, left, bbox.top - 2 * pixel);
    labelledTo = left + width;
  }
  ctx.restore();
}
