// The system curves of a job or a worker: what it uses of its GPUs, cores, memory and disk over time.

import { all } from "../api.js";
import { h, patch } from "../dom.js";
import { NONE, bytes, number } from "../format.js";
import { empty } from "../widgets.js";
import { Chart, MAX_SERIES } from "./chart.js";

const percent = (value) => `${Math.round(value)}%`;
const watts = (value) => `${Math.round(value)} W`;

const CHARTS = [
  { title: "GPU use", pattern: /^gpu\/(\d+)\/utilization$/, format: percent, top: 100 },
  { title: "GPU memory", pattern: /^gpu\/(\d+)\/memory_bytes$/, format: bytes, top: 1e6 },
  { title: "GPU power", pattern: /^gpu\/(\d+)\/watts$/, format: watts, top: 10 },
  { title: "Cores", pattern: /^cpu$/, format: (value) => number(value, 3), top: 1 },
  { title: "Memory", pattern: /^memory_bytes$/, format: bytes, top: 1e6 },
  { title: "Disk", pattern: /^disk_bytes$/, format: bytes, top: 1e6 },
];
const GAP_SECONDS = 5;

/** A worker's latest values, in words. */
export function inUse({ cpu, memory_bytes: memory, disk_bytes: disk, disk_total_bytes: size }) {
  if (cpu == null) return null;
  return `${cpu.toFixed(1)} cores and ${bytes(memory)} of memory in use · disk ${bytes(disk)} of ${bytes(size)}`;
}

export function gpuInUse(values, index) {
  const formats = Object.entries({ utilization: percent, memory_bytes: bytes, watts });
  const known = formats.filter(([name]) => `gpu/${index}/${name}` in values);
  return known.map(([name, format]) => format(values[`gpu/${index}/${name}`]).replace(" ", "\u00a0")).join(" · ");
}

export class SystemBoard {
  #points = [];
  #charts = new Map();
  #tools = h("div");
  #grid = h("div.charts");
  #nothing = h("div");
  #chosen;
  #path;
  #whyEmpty;

  constructor(path, signal, whyEmpty) {
    [this.#path, this.#whyEmpty] = [path, whyEmpty];
    this.element = h("div.stack", this.#tools, this.#grid, this.#nothing);
    addEventListener("themechange", () => this.#draw(), { signal });
    signal.addEventListener("abort", () => this.#charts.forEach((chart) => chart.destroy()));
  }

  /** Fetch the points that are new, and draw. */
  async load(signal) {
    this.#points = this.#points.concat(await all(this.#path, { cursor: this.#points.at(-1)?.number, signal }));
    this.#draw();
  }

  #draw() {
    const workers = sideBySide(this.#points);
    this.#chosen = workers.includes(this.#chosen) ? this.#chosen : workers[0];
    const points = withGaps(this.#points.filter((each) => !workers.length || each.worker === this.#chosen));
    const names = [...new Set(points.flatMap((each) => Object.keys(each.values)))];
    patch(this.#tools, workers.length > 0 && this.#chooser(workers));
    patch(this.#nothing, !points.length && empty("No system curves yet", this.#whyEmpty()));
    CHARTS.forEach(({ title, pattern, format, top }, place) => {
      const lines = names.flatMap((name) => (pattern.test(name) ? [line(name, pattern.exec(name)[1], points)] : []));
      if (!lines.length) {
        this.#charts.get(title)?.destroy();
        return this.#charts.delete(title);
      }
      if (!this.#charts.has(title)) {
        const later = CHARTS.slice(place).map((each) => this.#charts.get(each.title)?.element);
        this.#charts.set(title, new Chart(title));
        this.#grid.insertBefore(this.#charts.get(title).element, later.find(Boolean) ?? null);
      }
      lines.sort((a, b) => a.key.localeCompare(b.key, "en", { numeric: true }));
      const amounts = { format: (value) => (value == null ? NONE : format(value)), top };
      this.#charts.get(title).show({ xs: points.map((each) => each.x), lines, unit: "time", marks: [], amounts });
    });
  }

  #chooser(workers) {
    const onchange = (event) => {
      this.#chosen = event.target.value;
      this.#draw();
    };
    const options = workers.map((name) => h("option", { value: name, selected: name === this.#chosen }, name));
    return h("div.toolbar", h("label.inline", "Worker", h("select", { onchange }, options)));
  }
}

const line = (name, gpu, points) => ({
  key: name,
  label: gpu ? `GPU ${gpu}` : "in use",
  colour: Number(gpu ?? 0) % MAX_SERIES,
  values: points.map((each) => each.values[name] ?? null),
});

/** The workers to choose among, the latest attempt's first. A job that had one at a time has a single curve. */
function sideBySide(points) {
  const attempts = [...Map.groupBy(points, (each) => each.attempt).values()].reverse();
  const workers = attempts.map((own) => [...new Set(own.map((each) => each.worker))].sort());
  return workers.some((names) => names.length > 1) ? [...new Set(workers.flat())] : [];
}

/** No line crosses a time in which nothing ran. */
function withGaps(points) {
  const timed = points.map((each) => ({ ...each, x: Date.parse(each.time) / 1000 })).sort((a, b) => a.x - b.x);
  return timed.flatMap((each, at) => {
    const before = timed[at - 1];
    const isApart = before && (before.attempt !== each.attempt || each.x - before.x > 2 * each.seconds + GAP_SECONDS);
    return isApart ? [{ x: (before.x + each.x) / 2, values: {} }, each] : [each];
  });
}
