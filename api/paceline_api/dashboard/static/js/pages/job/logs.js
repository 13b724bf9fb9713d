import { all, saveBlob } from "../../api.js";
import { complain } from "../../dialogs.js";
import { h, patch } from "../../dom.js";
import { clock, count } from "../../format.js";
import { button, empty } from "../../widgets.js";
import { LOG_LINES } from "./feed.js";

const TERMINAL_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

export function logsTab(panel, feed) {
  const filter = h("input", {
    type: "search",
    placeholder: "Filter lines",
    "aria-label": "Filter lines",
    oninput: draw,
  });
  const note = h("small");
  const lines = h("div.card.listing.log", { role: "log", "aria-live": "off", "aria-label": "Log lines", tabindex: 0 });
  const nothing = h("div");
  const tools = h(
    "div.toolbar",
    filter,
    note,
    h(
      "div.actions",
      button("Download all", () => save().catch(complain), "small"),
    ),
  );
  let drawn = null;

  async function save() {
    const text = (each) => `${each.time} attempt ${each.attempt} rank ${each.rank}: ${each.line}\n`;
    saveBlob(new Blob((await all(`${feed.path}/logs`)).map(text)), `${feed.job.id}.log`);
  }

  const row = ({ number, time, rank, line }) =>
    h(
      "div",
      { "data-key": number },
      h("span.origin", clock(time), feed.job.ranks > 1 && ` rank ${rank}`),
      h("span.text", line.replace(TERMINAL_CODES, "")),
    );

  function draw() {
    const { logs } = feed;
    lines.hidden = tools.hidden = !logs?.length;
    if (!logs) return;
    const wanted = filter.value.toLowerCase();
    const version = `${logs.at(-1)?.number} ${wanted}`;
    if (version === drawn) return;
    drawn = version;
    const atEnd = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 24;
    const matching = logs.filter((each) => each.line.toLowerCase().includes(wanted));
    note.textContent = logs.length >= LOG_LINES ? `The last ${count(LOG_LINES)} lines` : "";
    patch(lines, matching.length ? matching.map(row) : h("span.muted", "No line matches."));
    const advice = "What the job prints appears here, with any traceback.";
    patch(nothing, !logs.length && empty("Nothing has been printed", advice));
    if (atEnd) lines.scrollTop = lines.scrollHeight;
  }

  panel.append(tools, lines, nothing);
  return draw;
}
