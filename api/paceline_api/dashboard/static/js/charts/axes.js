// Scales and axes, as uPlot's options.

import uPlot from "../../vendor/uplot/uPlot.esm.js";
import { count, number } from "../format.js";

export const FONT = `11px ${getComputedStyle(document.documentElement).fontFamily}`;

const WHOLE_STEPS = Array.from({ length: 13 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const LOG_TICKS = 6;

const axis = (ink) => ({ stroke: ink.text, font: FONT, ticks: { show: false }, grid: { stroke: ink.grid, width: 1 } });

const clock = (time, hasSeconds) =>
  time.toLocaleTimeString(undefined, { timeStyle: hasSeconds ? "medium" : "short", hourCycle: "h23" });

export function xAxis(ink) {
  const values = (_, ticks) => ticks.map((tick) => (ticks[1] - ticks[0] >= 1000 ? COMPACT.format(tick) : count(tick)));
  return { ...axis(ink), incrs: WHOLE_STEPS, values, space: 56, size: 26, grid: { show: false } };
}

/** In the browser's own time zone, with the day where that changes. */
export function timeAxis(ink) {
  const values = (_, ticks, __, ___, step) =>
    ticks.map((tick) => {
      if (tick % 1) return "";
      const time = new Date(tick * 1000);
      return time.getHours() || time.getMinutes() || step < 60 ? clock(time, step < 60) : DAY.format(time);
    });
  return { ...axis(ink), values, space: 72, size: 26, grid: { show: false } };
}

/** With as many digits as tell the ticks apart. */
function tickLabels(ticks, digits = 5) {
  const labels = ticks.map((tick) => number(tick, digits));
  return new Set(labels).size < ticks.length && digits < 15 ? tickLabels(ticks, digits + 1) : labels;
}

export function yAxis(ink, log, format) {
  const values = (_, ticks) => (format ? ticks.map((tick) => format(tick)) : tickLabels(ticks));
  const size = (_, labels) => 14 + 7 * Math.max(3, ...(labels ?? []).map((label) => label.length));
  return { ...axis(ink), values, size, space: 34, ...(log && { splits: logTicks, filter: (_, ticks) => ticks }) };
}

export function yScale(log) {
  return log ? { distr: 3, range: logRange } : { range: linearRange };
}

/** From zero, so that noise looks like noise, and to `top` at least. */
export const amountScale = (top) => ({ range: (_, __, max) => [0, max > top ? 1.08 * max : top] });

function linearRange(_, min, max) {
  if (!min && !max) return [0, 1];
  return uPlot.rangeNum(min, max, 0.05, true);
}

function logRange(_, min, max) {
  if (min == null) return [0.1, 1];
  const margin = Math.max(1.01, (max / min) ** 0.05);
  return [min / margin, max * margin];
}

/** uPlot labels little but the powers of ten, and an accuracy seldom spans one. */
function logTicks(_, __, min, max) {
  const powers = [];
  for (let power = Math.floor(Math.log10(min)); 10 ** power <= max; power++) powers.push(10 ** power);
  const within = (digits) =>
    powers.flatMap((power) => digits.map((digit) => digit * power)).filter((tick) => tick >= min && tick <= max);
  const ticks = max / min > 300 ? within([1]) : within([1, 2, 5]);
  if (ticks.length > 2 || max / min > 300)
    return ticks.filter((_, at) => at % Math.ceil(ticks.length / LOG_TICKS) === 0);
  const unit = 10 ** Math.floor(Math.log10((max - min) / LOG_TICKS));
  const step = unit * [1, 2, 5, 10].find((digit) => (max - min) / (digit * unit) <= LOG_TICKS);
  const even = Array.from({ length: LOG_TICKS + 1 }, (_, at) => (Math.ceil(min / step) + at) * step);
  return even.filter((tick) => tick <= max);
}
