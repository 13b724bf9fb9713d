// A job and its history, kept up to date: the past comes from the lists, and the rest from the job's stream.

import { all, request } from "../../api.js";
import { hasEpochs } from "../../metrics.js";
import { stream } from "../../stream.js";
import { latestOnly, poll } from "../../timing.js";
import { LIVE } from "../../widgets.js";

export const LOG_LINES = 1000;

const RESTING_SECONDS = 2;

const standing = (job) => JSON.stringify([job.state, job.attempt, job.finished_at, job.name, job.project, job.tags]);

/** Past the user's limit on streams, the lists alone keep the page up to date. */
const unlessOutOfStreams = (error) => error.status === 429 || Promise.reject(error);

export class Feed {
  job = null;
  metrics = [];
  events = [];
  /** Null until they are read, which is after the curves. */
  logs = null;
  #whole = false;
  #signal;
  #changed;

  constructor(id, signal, changed) {
    this.path = `jobs/${id}`;
    this.#signal = signal;
    this.#changed = changed;
  }

  /** Until the page is left. Rejects if the job is not there, or no longer. */
  follow() {
    return new Promise((_, reject) => {
      this.refresh = latestOnly(this.#signal, (own) => this.#keepUp(own), reject);
      // A browser allows a host six connections over all tabs, so one that is out of view gives up its stream.
      document.addEventListener("visibilitychange", () => this.refresh(), { signal: this.#signal });
      this.refresh();
    });
  }

  #keepUp(signal) {
    return poll(RESTING_SECONDS, signal, async (answered) => {
      if (document.hidden && this.job) return;
      const job = await request(this.path, { signal });
      const live = LIVE.includes(job.state);
      if (live || !this.#whole || standing(job) !== standing(this.job)) await this.#readHistory(job, signal);
      answered();
      if (live && !document.hidden) await this.#listen(signal).catch(unlessOutOfStreams);
    });
  }

  /** The metrics are all read again, as a resume may have dropped the last ones. */
  async #readHistory(job, signal) {
    this.#whole = false;
    const [metrics, events] = await Promise.all([
      all(`${this.path}/metrics`, { signal }),
      all(`${this.path}/events`, { signal }),
    ]);
    Object.assign(this, { job, metrics, events });
    this.#changed();
    this.logs = (await request(`${this.path}/logs`, { query: { tail: LOG_LINES }, signal })).items;
    this.#whole = true;
    this.#changed();
  }

  #listen(signal) {
    const query = {
      after_step: this.metrics.at(-1)?.step,
      after_event: this.events.at(-1)?.number,
      after_log: this.logs.at(-1)?.number,
    };
    return stream(`${this.path}/stream`, { query, signal }, (name, data) => {
      this.#take(name, data);
      this.#changed();
      return !LIVE.includes(this.job.state);
    });
  }

  #take(name, data) {
    if (name === "state") this.job = data;
    if (name === "progress") this.job.progress = data;
    if (name === "event") this.events.push(data);
    if (name === "log" && this.logs.push(data) > LOG_LINES) this.logs.shift();
    if (name === "metrics") {
      // After a recovery an epoch or a step may come a second time.
      const unit = hasEpochs(this.job) ? "epoch" : "step";
      const place = this.metrics.findLastIndex((row) => row[unit] < data[unit]) + 1;
      this.metrics.splice(place, Number(this.metrics[place]?.[unit] === data[unit]), data);
      // A script may report each of its metrics at other steps.
      this.job.metrics = unit === "epoch" ? data.values : { ...this.job.metrics, ...data.values };
    }
  }
}
