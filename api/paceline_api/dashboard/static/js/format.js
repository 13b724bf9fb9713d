// Numbers, sizes and times as text.

export const NONE = "–";

export const count = (value) => value.toLocaleString("en-US");

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const shellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

/** A spec's `command`, as one would type it. */
export const shellLine = (command) => (Array.isArray(command) ? command.map(shellWord).join(" ") : command);

export function number(value, digits = 4) {
  if (value == null) return NONE;
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(digits - 1)).toExponential();
  return size >= 10 ** digits ? count(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

export function bytes(size) {
  const units = ["B", "kB", "MB", "GB", "TB", "PB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(1, Number(size))) / 3));
  return `${number(Number(size) / 1000 ** power, 3)} ${units[power]}`;
}

/** Those that are known of a worker's, or that a job asks for. A worker has a `gpu_memory` for each device. */
export function sizes({ cpus, memory, gpu_memory: ofGpus }) {
  const each = [...new Set([ofGpus].flat().filter(Boolean).map(bytes))].join(" or ");
  const parts = [cpus && plural(cpus, "core"), memory && `${bytes(memory)} of memory`, each && `${each} a GPU`];
  return parts.filter(Boolean);
}

export function duration(seconds) {
  const whole = Math.round(seconds);
  const minutes = Math.floor(whole / 60);
  const hours = Math.floor(minutes / 60);
  if (hours >= 48) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  if (minutes) return `${minutes} min ${whole % 60} s`;
  return whole || !seconds ? `${whole} s` : "< 1 s";
}

const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });

export const clock = (stamp) => CLOCK.format(new Date(stamp));

export const moment = (stamp) => `${DAY.format(new Date(stamp))}, ${clock(stamp)}`;

export function ago(stamp) {
  const minutes = Math.floor((Date.now() - new Date(stamp)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 24 * 60 ? `${Math.floor(minutes / 60)} h ago` : DAY.format(new Date(stamp));
}
