// The frame of a page that lists a few things, and has buttons that change them.

import { all } from "./api.js";
import { complain } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { latestOnly, poll } from "./timing.js";
import * as ui from "./widgets.js";

const REFRESH_SECONDS = 5;

/**
 * Keeps `draw(items, action)` up to date with the list at `path`. `action(label, run, kind)` makes a button, after
 * whose work the list is read again. `tools(action)` gives those beside the heading.
 */
export function listPage(root, { title, path, tools, draw, signal }) {
  const body = h("div.stack");
  const refresh = latestOnly(
    signal,
    (own) => poll(REFRESH_SECONDS, own, async () => patch(body, draw(await all(path, { signal: own }), action))),
    complain,
  );
  function action(label, run, kind = "small") {
    return ui.button(label, () => run().then(() => void refresh(), complain), kind);
  }
  ui.setTitle(title);
  root.append(ui.heading(title, tools(action)), body);
  refresh();
}

export const buttonsColumn = (cell) => ({
  title: ui.unseen("Actions"),
  kind: "buttons",
  cell: (item) => h("div.actions", cell(item)),
});
