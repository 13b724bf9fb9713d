// Builds and updates elements. A string always becomes a text node, so nothing that a user wrote is parsed as HTML.

const properties = new WeakMap();
const OUTLIVE_A_PATCH = ["open", "aria-busy"];

const isProperty = (name) => name.startsWith("on") || name === "checked";
const isAttributes = (value) => value?.constructor === Object;

function nodes(children) {
  const shown = children.flat(Infinity).filter((child) => child || child === 0);
  return shown.map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

/**
 * `h("a.button", {href}, "Go")`. The attributes are optional; children that are null, false or "" are left out.
 * Handlers are set as properties, so one that returns false cancels its event.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const own = {};
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(isAttributes(children[0]) ? children.shift() : {})) {
    if (isProperty(name)) own[name] = value;
    else if (name.startsWith("aria-") && value != null) element.setAttribute(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  properties.set(Object.assign(element, own), own);
  element.append(...nodes(children));
  return element;
}

/**
 * Give `parent` these newly made children, by changing the ones that it has. Focus, selection and scrolling so outlive
 * a live update. Children with a `data-key` are matched by it, and the rest by their place.
 */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const child of [...parent.children].filter(keyOf)) {
    if (keys.has(keyOf(child))) keyed.set(keyOf(child), child);
    else child.remove();
  }
  let next = parent.firstChild;
  for (const node of wanted) {
    const old = keyOf(node) ? keyed.get(keyOf(node)) : !keyOf(next) && next;
    const kept = old?.nodeName === node.nodeName ? update(old, node) : node;
    if (kept === next) next = next.nextSibling;
    else parent.insertBefore(kept, next);
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const keyOf = (node) => node?.dataset?.key;

function update(old, node) {
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name) && !OUTLIVE_A_PATCH.includes(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name in properties.get(old)) old[name] = null;
  properties.set(Object.assign(old, properties.get(node)), properties.get(node));
  patch(old, [...node.childNodes]);
  return old;
}
