// The part of the address after its "?". What a page keeps there outlives Back and a reload, and goes with a link.

const split = () => location.hash.match(/^#?([^?]*)\??(.*)/s).slice(1);

export const addressPath = () => split()[0];

export const addressQuery = () => new URLSearchParams(split()[1]);

/** Set each name to its value, or its list of values. One that is empty is left out. `path` replaces the part before. */
export function remember(values, path = addressPath()) {
  const query = addressQuery();
  for (const [name, value] of Object.entries(values)) {
    query.delete(name);
    for (const each of [value].flat().filter(Boolean)) query.append(name, each);
  }
  history.replaceState(history.state, "", `#${path || "/jobs"}${query.size ? `?${query}` : ""}`);
}
