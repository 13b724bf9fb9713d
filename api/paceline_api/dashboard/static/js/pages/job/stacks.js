// Where each of a running job's processes is, at the moment of asking.

import { all } from "../../api.js";
import { ask, complain } from "../../dialogs.js";
import { h, patch } from "../../dom.js";
import { clock, sentence } from "../../format.js";
import { button, notice } from "../../widgets.js";

export async function showStacks(job) {
  const shown = h("div.stack.stacks", { tabindex: 0, role: "region", "aria-label": "Stacks" });
  const taken = h("span");
  async function take() {
    patch(shown, (await all(`jobs/${job.id}/stacks`)).map(ofWorker));
    patch(taken, `At ${clock(Date.now())}, with the innermost call first.`);
  }
  await take();
  const again = button("Take again", () => take().catch(complain));
  return ask({
    title: "Python stacks",
    body: [h("div.heading", taken, again), shown],
    confirm: "Close",
    dismiss: null,
  });
}

const ofWorker = ({ worker, processes, error }) =>
  h(
    "section.stack",
    h("h3", `Worker ${worker}`),
    error && notice("warn", `${sentence(error)}.`),
    processes.map(ofProcess),
  );

const ofProcess = ({ pid, rank, command, threads, error }) =>
  h(
    "div.process",
    h("p", h("b", rank === null ? `Process ${pid}` : `Rank ${rank}, process ${pid}`), " ", h("code", command)),
    error && notice("warn", `No stack: ${error}.`),
    threads.map(({ name, frames }, place) =>
      h(
        "details",
        { open: !place },
        h("summary", `Thread ${name}`),
        frames.map(({ function: called, file, line }) => h("pre", called, " ", h("span", `${file}:${line}`))),
      ),
    ),
  );
