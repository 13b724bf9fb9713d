// Turns rows of metrics into the columns that a chart draws.

import uPlot from "../../vendor/uplot/uPlot.esm.js";

export function metricNames(rows) {
  const names = new Set();
  for (const row of rows) for (const name in row.values) names.add(name);
  return names;
}

/** An exponential moving average, corrected for its start from zero. */
function smooth(values, weight) {
  let [sum, share] = [0, 0];
  return values.map((value) => {
    if (value == null) return value;
    sum = weight * sum + (1 - weight) * value;
    share = weight * share + (1 - weight);
    return sum / share;
  });
}

/** Each line has `rows` and the name of a `metric` in them. The lines come back with `values` at common `xs`. */
export function aligned(lines, unit, smoothing) {
  const tables = lines.map(({ rows, metric }) => [rows.map((row) => row[unit]), rows.map((row) => row.values[metric])]);
  const shared = lines.every((line) => line.rows === lines[0].rows);
  const [xs, ...columns] = shared ? [tables[0][0], ...tables.map(([, values]) => values)] : uPlot.join(tables);
  const filled = (line, values) => ({ ...line, values, smoothed: smoothing ? smooth(values, smoothing) : null });
  return { xs, lines: lines.map((line, at) => filled(line, columns[at])) };
}
