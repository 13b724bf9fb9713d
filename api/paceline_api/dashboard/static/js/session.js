// The token. It is sent only by this page's own code, never as a cookie, so another site has nothing to ride on.

const KEY = "paceline.token";

export const token = () => localStorage.getItem(KEY);

export const signIn = (value) => localStorage.setItem(KEY, value);

export function signOut(why) {
  localStorage.removeItem(KEY);
  if (!why) sessionStorage.clear(); // the drafts, unless the token just has to be given again
  dispatchEvent(new CustomEvent("signout", { detail: why }));
}

/** Call back when this tab signs out, with the reason if there is one, and when another tab signs in or out. */
export function watchSession(changed) {
  addEventListener("signout", (event) => changed(event.detail));
  addEventListener("storage", (event) => [KEY, null].includes(event.key) && changed());
}

/** The token of a `#token=…` link, which is taken out of the address. */
export function takeLinkedToken() {
  const linked = location.hash.match(/^#token=(.*)/s)?.[1];
  if (linked === undefined) return null;
  history.replaceState(null, "", "#/jobs");
  try {
    return decodeURIComponent(linked);
  } catch {
    return linked;
  }
}
