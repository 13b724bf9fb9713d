// Server-sent events, read by fetch because EventSource cannot send a token in a header.

import { parseJson, request } from "./api.js";

/** Call `onEvent(name, data)` for each event, until it returns true or the stream ends. */
export function stream(path, { query, signal }, onEvent) {
  async function read(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const blocks = (rest + chunk.value).split("\n\n");
      rest = blocks.pop();
      for (const block of blocks) {
        const lines = block.split("\n");
        const field = (name) => lines.find((line) => line.startsWith(`${name}: `))?.slice(name.length + 2);
        if (field("event") && onEvent(field("event"), parseJson(field("data")))) return reader.cancel();
      }
    }
  }
  return request(path, { query, signal, read });
}
