// A spec as YAML, and as a flat list of fields. The API does all the reading of YAML.

const isMapping = (value) => value?.constructor === Object;

export function inline(value) {
  if (Array.isArray(value)) return `[${value.map(inline).join(", ")}]`;
  if (isMapping(value))
    return `{${Object.entries(value)
      .map((pair) => pair.map(inline).join(": "))
      .join(", ")}}`;
  if (typeof value !== "string") return String(value);
  if (/^[a-z_]([\w./:-]*\w)?$/i.test(value) && !/^(null|true|false|yes|no|on|off)$/i.test(value)) return value;
  // JSON leaves these as they are, and YAML refuses them or takes them for the end of a line.
  const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value).replace(/[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]/g, escaped);
}

const isSection = (value) => isMapping(value) && Object.keys(value).length > 0;

/** A line is `{indent, key, value}`, with no value where a section begins. */
export function yamlLines(mapping, indent = "") {
  return Object.entries(mapping).flatMap(([name, value]) => {
    const line = { indent, key: inline(name) };
    return isSection(value) ? [line, ...yamlLines(value, `${indent}  `)] : [{ ...line, value: inline(value) }];
  });
}

export function toYaml(mapping) {
  return yamlLines(mapping)
    .map(({ indent, key, value }) => `${indent}${key}:${value ? ` ${value}` : ""}\n`)
    .join("");
}

/** Each field that is set, as `[dotted path, value as text]`. */
export function fields(mapping, prefix = "") {
  return Object.entries(withoutUnset(mapping)).flatMap(([name, value]) =>
    isSection(value) ? fields(value, `${prefix}${name}.`) : [[prefix + name, inline(value)]],
  );
}

/** Without the fields that are null or empty. */
export function withoutUnset(mapping) {
  const pairs = Object.entries(mapping).map(([name, value]) => [name, isMapping(value) ? withoutUnset(value) : value]);
  return Object.fromEntries(pairs.filter(([, value]) => !["null", "[]", "{}"].includes(inline(value))));
}
