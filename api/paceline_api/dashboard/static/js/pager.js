// A place in a list that is read a page at a time, newest first.

import { request } from "./api.js";
import { h } from "./dom.js";
import { button } from "./widgets.js";

const PAGE_SIZE = 50;

/** `turned` is called when the user has moved to another page. */
export function pager(turned) {
  let cursors = [];
  let next = null;

  function turn(label, to) {
    const onclick = () => {
      if (!to) return;
      [cursors, next] = [to, null];
      scrollTo(0, 0);
      turned();
    };
    return button(label, onclick, "plain", { "aria-disabled": !to });
  }

  return {
    reset: () => (cursors = []),

    async read(path, filters, signal) {
      const page = await request(path, { query: { ...filters, limit: PAGE_SIZE, cursor: cursors.at(-1) }, signal });
      if (!page.items.length && cursors.pop()) return this.read(path, filters, signal); // its items were deleted
      next = page.next;
      return page.items;
    },

    buttons: () =>
      (next || cursors.length > 0) &&
      h(
        "nav.actions.pager",
        { "aria-label": "Pages" },
        turn("Newer", cursors.length && cursors.slice(0, -1)),
        turn("Older", next && [...cursors, next]),
      ),
  };
}
