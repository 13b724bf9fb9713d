// A place in a list that is read a page at a time, newest first. It is kept in the address.

import { addressQuery, remember } from "./address.js";
import { request } from "./api.js";
import { h } from "./dom.js";
import { button } from "./widgets.js";

const PAGE_SIZE = 50;

/** `turned` is called when the user has moved to another page. */
export function pager(turned) {
  let cursors =
    addressQuery()
      .get("page")
      ?.match(/\d{1,18}/g) ?? [];
  let next = null;

  function go(to) {
    [cursors, next] = [to, null];
    remember({ page: cursors.join("-") });
  }

  function turn(label, to) {
    const onclick = () => {
      if (!to) return;
      go(to);
      scrollTo(0, 0);
      turned();
    };
    return button(label, onclick, "plain", { "aria-disabled": !to });
  }

  return {
    reset: () => go([]),

    async read(path, filters, signal) {
      const page = await request(path, { query: { ...filters, limit: PAGE_SIZE, cursor: cursors.at(-1) }, signal });
      if (!page.items.length && cursors.length) {
        go(cursors.slice(0, -1)); // its items were deleted
        return this.read(path, filters, signal);
      }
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
