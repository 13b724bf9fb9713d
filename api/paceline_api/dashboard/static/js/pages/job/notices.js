// What the top of a job's page says before anything else: why it waits or has failed, and what it warns of.

import { h } from "../../dom.js";
import { plural } from "../../format.js";
import { notice, why } from "../../widgets.js";

const IN_VIEW = 3;

export function notices({ job, events }) {
  const early =
    job.state === "succeeded" &&
    events.findLast((each) => each.kind === "stopped_early" && each.attempt === job.attempt);
  const warnings = job.warnings.toReversed().map(({ message }) => notice("warn", h("span.text", message)));
  const earlier = warnings.slice(IN_VIEW);
  return [
    why(job),
    warnings.slice(0, IN_VIEW),
    earlier.length > 0 &&
      h("details", h("summary", plural(earlier.length, "earlier warning")), h("div.stack", earlier)),
    early && notice("queued", h("span.text", early.message)),
  ];
}
