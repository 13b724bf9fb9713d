import { route } from "../api.js";
import { SystemBoard } from "../charts/system.js";
import { h } from "../dom.js";
import { poll } from "../timing.js";
import * as ui from "../widgets.js";

export function workerSystemPage(root, { query, signal }) {
  const name = query.get("name") ?? "";
  const board = new SystemBoard(route("workers", name, "system"), signal, () => "They appear within a few seconds.");
  const about = "What the worker and all of its jobs use. Its disk is the one that has its home folder.";
  ui.setTitle(name);
  root.append(
    ui.heading(name, h("a.button", { href: "#/workers" }, "All workers")),
    h("p.muted", about),
    board.element,
  );
  return poll(5, signal, () => board.load(signal));
}
