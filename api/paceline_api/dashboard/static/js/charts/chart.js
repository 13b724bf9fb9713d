// One line chart, with a legend that reads out the values under the cursor, or else the latest.

import uPlot from "../../vendor/uplot/uPlot.esm.js";
import { addressQuery, remember } from "../address.js";
import { h, patch } from "../dom.js";
import { count, moment, number } from "../format.js";
import { colour } from "../theme.js";
import { FONT, amountScale, timeAxis, xAxis, yAxis, yScale } from "./axes.js";
import { drawMarks } from "./marks.js";

/** The number of `--series-N` colours. */
export const MAX_SERIES = 8;

const HEIGHT = 210;
const FEW_POINTS = 24;
const FAINT = 0.3;
const PRESSES = ["mousedown", "mouseup", "dblclick"];

const isNumber = (value) => value != null;

const place = (unit, x) => (unit === "time" ? moment(x * 1000) : `${unit} ${count(x)}`);

/** Those on the page. All that count the same unit share one cursor and one zoom. */
const charts = new Set();

export class Chart {
  #canvas = h("div.plot", { tabindex: 0, role: "img", onkeydown: (event) => this.#key(event) });
  #position = h("small");
  #legend = h("div.legend");
  #hidden;
  #resizing = new ResizeObserver(() => this.#fit());
  #plot;
  #view;
  #shape;
  #zoom = null;

  constructor(title) {
    this.title = title;
    this.#hidden = new Set(addressQuery().getAll(`hide.${title}`));
    this.element = h("figure.card.chart", h("figcaption", h("h2", title), this.#position), this.#canvas, this.#legend);
    this.#canvas.onblur = () => this.#plot.setCursor({ left: -10, top: -10 }, true, true);
    this.#resizing.observe(this.#canvas);
    charts.add(this);
  }

  /**
   * `lines` are `{key, label, colour, values}`, with a value for each of `xs`: null for a gap, undefined to draw across.
   * A line that also has `smoothed` is drawn by those, over a faint one of its values.
   * `marks` are `{x, label}`. `unit` names what x counts, and `time` is seconds since 1970.
   * With `amounts`, y is one: its `format` words a value, and the axis reaches from zero to its `top` at least.
   */
  show(view) {
    const { xs, lines, unit } = (this.#view = view);
    const log = view.log && lines.every((line) => line.values.every((value) => !isNumber(value) || value > 0));
    const shape = JSON.stringify([unit, log, colour("text"), lines.map((line) => [line.key, !line.smoothed])]);
    const data = [xs, ...this.#strokes().map((stroke) => stroke.values)];
    if (shape === this.#shape) {
      this.#plot.setData(data);
    } else {
      this.#plot?.destroy();
      const zoom = addressQuery().getAll(`${unit}s`).map(Number);
      [this.#shape, this.#zoom] = [shape, zoom[0] < zoom[1] ? zoom : null];
      this.#plot = new uPlot(this.#options(log), data, this.#canvas);
    }
    const marked = view.marks.map((mark) => `; ${mark.label} at ${number(mark.x)}`).join("");
    this.#canvas.ariaLabel = `${this.title} up to ${place(unit, xs.at(-1))}${marked}. Arrow keys read the values.`;
    this.#readOut();
  }

  destroy() {
    charts.delete(this);
    this.#resizing.disconnect();
    this.#plot?.destroy();
    this.#plot = null;
    this.element.remove();
  }

  #size() {
    return { width: this.#canvas.clientWidth || 300, height: HEIGHT };
  }

  #fit() {
    const width = this.#canvas.clientWidth;
    if (width && this.#plot && width !== this.#plot.width) this.#plot.setSize(this.#size());
  }

  #strokes() {
    const { lines } = this.#view;
    const behind = lines.filter((line) => line.smoothed).map((line) => ({ ...line, faint: true }));
    return [...behind, ...lines.map((line) => ({ ...line, values: line.smoothed ?? line.values }))];
  }

  #options(log) {
    const ink = { text: colour("muted"), grid: colour("line") };
    const series = this.#strokes().map((line) => ({
      stroke: colour(`series-${line.colour}`),
      width: line.faint ? 1 : 1.75,
      alpha: line.faint ? FAINT : 1,
      show: !this.#hidden.has(line.key),
      points: { show: showsPoints, size: 5, fill: colour(`series-${line.colour}`) },
    }));
    const { unit, amounts } = this.#view;
    const unzoom = () => () => this.#zoomTo(null);
    return {
      ...this.#size(),
      padding: [16, this.#view.unit === "time" ? 28 : 18, 0, 0],
      legend: { show: false },
      cursor: {
        y: false,
        sync: { key: unit, filters: { pub: (type) => !PRESSES.includes(type) } },
        drag: { setScale: false, dist: 8 },
        bind: { dblclick: unzoom },
      },
      scales: {
        x: { time: unit === "time", range: () => this.#zoom ?? this.#extent() },
        y: amounts ? amountScale(amounts.top) : yScale(log),
      },
      axes: [(unit === "time" ? timeAxis : xAxis)(ink), yAxis(ink, log, amounts?.format)],
      series: [{}, ...series],
      hooks: {
        draw: [(plot) => drawMarks(plot, this.#view.marks, ink, FONT)],
        setCursor: [() => this.#readOut()],
        setSelect: [(plot) => this.#zoomToSelection(plot)],
      },
    };
  }

  /** Wide enough for the marks too: a pause comes after the last whole epoch. */
  #extent() {
    const { xs, marks } = this.#view;
    const shown = [xs[0], xs.at(-1), ...marks.map((mark) => mark.x)];
    const [min, max] = [Math.min(...shown), Math.max(...shown)];
    return min < max ? [min, max] : [min - 1, max + 1];
  }

  #zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (!width) return;
    plot.setSelect({ left: 0, width: 0 }, false);
    this.#zoomTo([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
  }

  #zoomTo(range) {
    const { unit } = this.#view;
    remember({ [`${unit}s`]: range?.map((end) => end.toPrecision(12)) });
    for (const chart of [...charts].filter((each) => each.#view?.unit === unit)) {
      chart.#zoom = range;
      const [min, max] = range ?? chart.#extent();
      chart.#plot.setScale("x", { min, max });
      chart.#readOut();
    }
  }

  #readOut() {
    const { xs, lines, unit, amounts } = this.#view;
    const at = this.#plot?.cursor.idx ?? xs.length - 1;
    const reset = h("button.link", { type: "button", onclick: () => this.#zoomTo(null) }, "Reset zoom");
    const linear = this.#view.log && this.#plot?.scales.y.distr === 1 && "linear, as it reaches 0 · ";
    patch(this.#position, this.#zoom && reset, linear, place(unit, xs[at] ?? xs.at(-1)));
    const entry = ({ key, label, colour: index, values, smoothed }) => {
      const own = this.#plot?.cursor.idx ?? values.findLastIndex(isNumber);
      const older = own !== at && own >= 0 && h("small", `at ${place(unit, xs[own])}`);
      const mean = isNumber(smoothed?.[own]) && h("small", `smoothed ${number(smoothed[own])}`);
      const pressed = { type: "button", "aria-pressed": !this.#hidden.has(key), onclick: () => this.#toggle(key) };
      const name = [h(`i.swatch.series-${index}`), h("span", label)];
      return h("button", pressed, name, h("b", (amounts?.format ?? number)(values[own])), older, mean);
    };
    patch(this.#legend, lines.map(entry));
  }

  #toggle(key) {
    const show = this.#hidden.delete(key);
    if (!show) this.#hidden.add(key);
    remember({ [`hide.${this.title}`]: [...this.#hidden] });
    this.#strokes().forEach((each, at) => each.key === key && this.#plot.setSeries(at + 1, { show }));
    this.#readOut();
  }

  #key(event) {
    const { xs } = this.#view;
    const now = this.#plot.cursor.idx ?? xs.length - 1;
    const stride = Math.ceil(xs.length / 100);
    const to = { ArrowLeft: now - stride, ArrowRight: now + stride, Home: 0, End: Infinity }[event.key];
    if (to === undefined || event.altKey) return;
    event.preventDefault();
    const x = xs[Math.max(0, Math.min(to, xs.length - 1))];
    this.#plot.setCursor({ left: this.#plot.valToPos(x, "x"), top: 1 }, true, true);
  }
}

/** Where there is room for them, and for a line that would hardly show without, such as a test set's one score. */
const showsPoints = (plot, index, first, last) =>
  last - first < FEW_POINTS || plot.data[index].filter(isNumber).length < 3;
