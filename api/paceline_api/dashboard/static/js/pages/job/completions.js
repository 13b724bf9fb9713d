// What a language model writes for a few validation prompts. All of it is users' text, and is shown only as text.

import { h } from "../../dom.js";

const field = (title, text) => h("div", h("dt", title), h("dd.text", text));

export function completions({ items }) {
  return items.map(({ row, prompt, expected, completion, stopped }) =>
    h(
      "dl.completion",
      field(`Prompt, from ${row}`, prompt),
      field("Expected", expected),
      field(stopped ? "The model" : "The model, cut off before it stopped", completion),
    ),
  );
}
