// A sweep's plots, as SVG: all curves, the value against a parameter, and parallel coordinates.

import { h } from "../../dom.js";
import { number } from "../../format.js";
import { inline } from "../../specs.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [420, 220, 52, 16, 10, 26];

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

const short = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

/** A scale has `at(value)`, from 0 to 1, and `ticks` as `[value, text]`. */
export function numbers(values, log = false) {
  const warp = log ? Math.log10 : Number;
  const [low, high] = [Math.min, Math.max].map((pick) => warp(values.reduce((one, other) => pick(one, other))));
  const at = (value) => (high > low ? (warp(value) - low) / (high - low) : 0.5);
  if (high === low) return { at, ticks: [[values[0], number(values[0])]] };
  const decades = log && high - low >= 2;
  const [from, to] = log && !decades ? [10 ** low, 10 ** high] : [low, high];
  const rough = (to - from) / 5;
  const fits = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const step = decades || values.every(Number.isInteger) ? Math.max(1, fits) : fits;
  const ticks = [];
  for (let index = Math.ceil(from / step - 1e-9); index * step <= to + step * 1e-9; index++) {
    ticks.push(decades ? 10 ** (index * step) : index * step);
  }
  return { at, ticks: ticks.map((value) => [value, number(value)]) };
}

/** For a parameter as the spec gives it: a list of choices, or a range. */
export function scaleOf(parameter) {
  if (!Array.isArray(parameter)) return numbers([parameter.min, parameter.max], parameter.log);
  const choices = parameter.every(Number.isFinite) ? parameter.toSorted((a, b) => a - b) : parameter;
  const names = choices.map(inline);
  const every = Math.ceil(names.length / 6);
  return {
    at: (value) => (names.indexOf(inline(value)) + 0.5) / names.length,
    ticks: choices.map((value, at) => [value, short(names[at], 12)]).filter((_, at) => at % every === 0),
  };
}

/** The better a trial, the darker; and the best has a colour of its own. `trials` come best first, and are drawn last. */
function marks(trials, draw) {
  return trials
    .map((trial, place) => {
      const look = { class: place ? "mark" : "mark best", opacity: place ? 0.8 - (0.6 * place) / trials.length : 1 };
      return svg("g", look, svg("title", {}, `Trial ${trial.number}: ${number(trial.value)}`), draw(trial));
    })
    .reverse();
}

function frame(label, xs, ys, content) {
  const x = (value) => LEFT + 6 + xs.at(value) * (WIDTH - LEFT - RIGHT - 12);
  const y = (value) => HEIGHT - BOTTOM - 6 - ys.at(value) * (HEIGHT - TOP - BOTTOM - 12);
  return svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label },
    ys.ticks.map(([value, text]) => [
      svg("line", { x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, text),
    ]),
    xs.ticks.map(([value, text]) => svg("text", { x: x(value), y: HEIGHT - 8, "text-anchor": "middle" }, text)),
    content(x, y),
  );
}

const line = (points) => svg("polyline", { points: points.join(" ") });
const dot = ([cx, cy], r) => svg("circle", { cx, cy, r });

/** `curves` has each job's `[x, value]` pairs. */
export function allCurves(label, trials, curves) {
  const of = (trial) => trial.jobs.map((job) => curves[job]).filter(Boolean);
  const points = trials.flatMap(of).flat();
  if (!points.length) return null;
  const [xs, ys] = [0, 1].map((axis) => numbers(points.map((point) => point[axis])));
  return frame(label, xs, ys, (x, y) =>
    marks(trials, (trial) =>
      of(trial).map((curve) => {
        const drawn = curve.map(([at, value]) => [x(at), y(value)]);
        return [line(drawn), dot(drawn.at(-1), 2)];
      }),
    ),
  );
}

/** These two use the value at the first rung, which is the only one that every trial has. */
export function scatter(label, trials, path, parameter) {
  const ys = numbers(trials.map((trial) => trial.values[0]));
  return frame(label, scaleOf(parameter), ys, (x, y) =>
    marks(trials, (trial) => dot([x(trial.parameters[path]), y(trial.values[0])], 4)),
  );
}

export function parallelCoordinates(label, trials, parameters, metric) {
  const axes = Object.entries(parameters).map(([path, each]) => [
    path,
    scaleOf(each),
    (trial) => trial.parameters[path],
  ]);
  axes.push([metric, numbers(trials.map((trial) => trial.values[0])), (trial) => trial.values[0]]);
  const width = Math.max(Math.min(1100, innerWidth - 60), 150 * axes.length);
  const x = (place) => 90 + (place * (width - 180)) / (axes.length - 1);
  const y = (scale, value) => 250 - scale.at(value) * 215;
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${width} 265`, role: "img", "aria-label": label },
    marks(trials, (trial) => line(axes.map(([, scale, of], place) => [x(place), y(scale, of(trial))]))),
    axes.map(([title, scale], place) => [
      svg("line", { class: "axis", x1: x(place), x2: x(place), y1: 28, y2: 257 }),
      svg("text", { class: "title", x: x(place), y: 14, "text-anchor": "middle" }, short(title, 28)),
      scale.ticks.map(([value, text]) =>
        svg("text", { x: x(place) - 6, y: y(scale, value) + 4, "text-anchor": "end" }, text),
      ),
    ]),
  );
  plot.style.minWidth = `${0.9 * width}px`; // any narrower, and its labels could not be read
  return h("div.scrolls", plot);
}
