// The job's plots, or a language model's completions. One that is kept for each epoch gets a slider.

import { all, readBlob, request } from "../../api.js";
import { ask, complain } from "../../dialogs.js";
import { h, patch } from "../../dom.js";
import { count } from "../../format.js";
import { trueEpoch } from "../../metrics.js";
import { latestOnly } from "../../timing.js";
import { button, empty } from "../../widgets.js";
import { completions } from "./completions.js";
import { reloader } from "./reload.js";

const NAME = /^(?<title>.*?)(?:-epoch-(?<epoch>\d+))?\.(?<format>png|txt)$/;
const WIDE_PIXELS = 900;
const SLIDING_SECONDS = 0.08;

export function picturesTab(panel, feed, signal) {
  const grid = h("div.pictures");
  const nothing = h("div");
  const viewers = new Map();

  async function load(own) {
    const artifacts = await all(`${feed.path}/artifacts`, { signal: own });
    const pictures = artifacts.map((each) => ({ ...each, ...each.name.match(NAME)?.groups }));
    const series = Map.groupBy(
      pictures.filter(({ title }) => title && title !== "curves"),
      (each) => each.title,
    );
    for (const title of series.keys()) {
      if (!viewers.has(title)) viewers.set(title, viewer(grid, title, feed, signal));
    }
    const [lack, advice] =
      feed.job.kind === "language_model"
        ? ["No completions yet", "After each epoch, the model completes a few validation prompts."]
        : [
            "No pictures yet",
            "If the trainer draws samples, embeddings, routes or mistakes, they appear here after an epoch.",
          ];
    patch(nothing, !viewers.size && empty(lack, advice));
    await Promise.all([...series].map(([title, frames]) => viewers.get(title)(frames)));
  }

  panel.append(grid, nothing);
  return reloader(feed, signal, () => !panel.hidden, load);
}

/** Adds a card, and gives the function that hands it its frames. It follows the newest until the user slides back. */
function viewer(grid, title, feed, signal) {
  const label = h("small", "drawing…");
  const image = title === "completions" ? h("div.completions") : h("img", { alt: "", onload, onclick: enlarge });
  const slider = h("input", {
    type: "range",
    min: 0,
    max: 0,
    "aria-label": `Epoch of ${title}`,
    oninput: () => show(SLIDING_SECONDS),
  });
  let frames = [];
  let shown = null;

  function onload() {
    card.classList.toggle("broad", image.naturalWidth > WIDE_PIXELS);
  }

  function enlarge() {
    const copy = h("img", { src: image.src, alt: image.alt, width: image.naturalWidth });
    const body = h("div.enlarged", { tabindex: 0 }, copy);
    return shown && ask({ title, body, confirm: "Close", dismiss: null });
  }

  const show = latestOnly(
    signal,
    async (own) => {
      const frame = frames[slider.value];
      const version = `${frame.name} ${frame.created_at}`;
      if (version === shown) return;
      const caption = frame.epoch
        ? `epoch ${count(trueEpoch(feed.job, Number(frame.epoch)))}`
        : `step ${count(frame.step)}`;
      slider.ariaValueText = caption;
      const address = `${feed.path}/artifacts/${encodeURIComponent(frame.name)}`;
      if (frame.format === "txt") {
        patch(image, completions(await request(address.replace(/txt$/, "json"), { signal: own })));
      } else {
        // The browser sets an SVG's text, so a label is readable in any script that its reader has a font for.
        const svg = await request(address.replace(/png$/, "svg"), { read: readBlob, signal: own });
        URL.revokeObjectURL(image.src);
        Object.assign(image, { src: URL.createObjectURL(svg), alt: `${title}, at ${caption}` });
      }
      label.textContent = caption;
      shown = version;
    },
    complain,
  );

  signal.addEventListener("abort", () => URL.revokeObjectURL(image.src));
  const larger = image.matches("img") && button("Enlarge", enlarge, "small", { "aria-label": `Enlarge ${title}` });
  const card = grid.appendChild(
    h("figure.card.picture", h("figcaption", h("h2", title), label, larger), slider, image),
  );
  return (given) => {
    const following = slider.value === slider.max;
    frames = given.filter((frame) => frame.epoch).sort((a, b) => a.epoch - b.epoch);
    // Of a long job not every epoch is kept, so the newest picture may be the one that has no number.
    frames.push(...given.filter((frame) => !frame.epoch && frame.step > (frames.at(-1)?.step ?? -1)));
    Object.assign(slider, { max: frames.length - 1, hidden: frames.length < 2 });
    if (following) slider.value = slider.max;
    return show();
  };
}
