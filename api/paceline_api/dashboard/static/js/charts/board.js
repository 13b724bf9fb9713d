// A grid of charts, with the controls that they share. Their settings are kept in the address.

import { addressQuery, remember } from "../address.js";
import { h, patch } from "../dom.js";
import { empty, segments } from "../widgets.js";
import { Chart } from "./chart.js";
import { aligned } from "./series.js";

const UNITS = { epoch: "By epoch", step: "By step" };

export class Board {
  #charts = new Map();
  #units = h("div");
  #log = h("input", { type: "checkbox", checked: addressQuery().has("log"), onchange: () => this.#changed() });
  #smoothing = h("input", {
    type: "range",
    min: 0,
    max: 20,
    value: Number(addressQuery().get("smoothing")) || 0,
    oninput: () => this.#changed(),
  });
  #grid = h("div.charts");
  #nothing = h("div");
  #chosenUnit = Object.keys(UNITS).find((unit) => unit === addressQuery().get("by"));
  #source;

  /**
   * `source.panels(unit)` gives `{title, lines}` for each chart, and `source.marks(unit)` their marks. Until the user
   * picks an axis, `source.unit()` does. `source.unitChanged()` may then fetch what that axis needs. With
   * `source.byStepOnly()` there is no axis to pick.
   */
  constructor(source, signal, ...tools) {
    this.#source = source;
    const controls = [h("label.inline", this.#log, "Log scale"), h("label.inline", "Smoothing", this.#smoothing)];
    this.element = h(
      "div.stack",
      h("div.toolbar", this.#units, controls, h("div.actions", tools)),
      this.#grid,
      this.#nothing,
    );
    addEventListener("themechange", () => this.draw(), { signal });
    signal.addEventListener("abort", () => this.#charts.forEach((chart) => chart.destroy()));
  }

  get unit() {
    return (!this.#source.byStepOnly() && this.#chosenUnit) || this.#source.unit();
  }

  draw() {
    if (!this.element.checkVisibility()) return;
    const { unit } = this;
    const panels = this.#source.panels(unit);
    const marks = this.#source.marks?.(unit) ?? [];
    patch(
      this.#units,
      !this.#source.byStepOnly() &&
        segments("Horizontal axis", Object.entries(UNITS), unit, (value) => this.#choose(value)),
    );
    patch(this.#nothing, !panels.length && empty("No curves", this.#source.whyEmpty(unit)));
    this.#arrange(panels.map((panel) => panel.title));
    // The slider's twenty notches reach a weight of 0.99, and are finer towards it.
    const smoothing = 1 - 10 ** (-this.#smoothing.value / 10);
    for (const { title, lines } of panels) {
      this.#charts.get(title).show({ ...aligned(lines, unit, smoothing), unit, marks, log: this.#log.checked });
    }
  }

  #choose(unit) {
    this.#chosenUnit = unit;
    this.#source.unitChanged();
    this.#changed();
  }

  #changed() {
    remember({ by: this.#chosenUnit, log: Number(this.#log.checked), smoothing: Number(this.#smoothing.value) });
    this.draw();
  }

  #arrange(titles) {
    for (const [title, chart] of this.#charts) {
      if (titles.includes(title)) continue;
      chart.destroy();
      this.#charts.delete(title);
    }
    titles.forEach((title, place) => {
      if (!this.#charts.has(title)) this.#charts.set(title, new Chart(title));
      const { element } = this.#charts.get(title);
      if (this.#grid.children[place] !== element) this.#grid.insertBefore(element, this.#grid.children[place] ?? null);
    });
  }
}
