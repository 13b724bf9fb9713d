import { SystemBoard } from "../../charts/system.js";
import { h } from "../../dom.js";
import { LIVE } from "../../widgets.js";
import { reloader } from "./reload.js";

const TRACKERS = { wandb: "W&B", mlflow: "MLflow" };

export function systemTab(panel, feed, signal) {
  const board = new SystemBoard(`${feed.path}/system`, signal, () =>
    LIVE.includes(feed.job.state) ? "They appear here once it runs." : "None of its attempts was measured.",
  );
  panel.append(board.element);
  return reloader(
    feed,
    signal,
    () => !panel.hidden,
    (own) => board.load(own),
  );
}

/** The job chose these addresses, so each link says where it leads. */
export function trackerLinks({ tracker_runs: runs }) {
  const link = ({ tracker, url }) =>
    h("a", { href: url, target: "_blank", rel: "noreferrer" }, `${TRACKERS[tracker]} run at ${new URL(url).host}`);
  return runs.filter(({ url }) => URL.canParse(url)).map(link);
}
