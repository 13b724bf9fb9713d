// Light, dark, or whichever the system has. The colours themselves are in base.css.

const KEY = "paceline.theme";
const root = document.documentElement;

export const THEMES = ["system", "light", "dark"];

export const theme = () => root.dataset.theme;

const colours = new Map();

function announce() {
  colours.clear();
  dispatchEvent(new Event("themechange"));
}

export function setTheme(name) {
  localStorage.setItem(KEY, name);
  root.dataset.theme = name;
  announce();
}

/** The value of a colour's custom property in the present theme, for drawing on a canvas. */
export function colour(name) {
  if (!colours.has(name)) {
    const probe = root.appendChild(document.createElement("i"));
    probe.style.color = `var(--${name})`;
    colours.set(name, getComputedStyle(probe).color);
    probe.remove();
  }
  return colours.get(name);
}

root.dataset.theme = localStorage.getItem(KEY) ?? "system";
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", announce);
