import { ApiError, request } from "../api.js";
import { explain } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { signIn } from "../session.js";
import { field, logo, notice, setTitle } from "../widgets.js";

/** The user whose token this is. */
export async function whoIs(token) {
  if (/^[ -~]+$/.test(token)) return request("me", { as: token });
  throw new ApiError(401, JSON.stringify({ detail: "that is not a token: it is empty, or has letters that none has" }));
}

export function signInPage(root, why, signedIn) {
  const input = h("input", { type: "password", name: "token", required: true, autocomplete: "current-password" });
  const problem = h("div", { role: "alert" }, why && notice("bad", why));

  async function onsubmit(event) {
    event.preventDefault();
    const token = input.value.trim();
    try {
      await whoIs(token);
      signIn(token);
      signedIn();
    } catch (error) {
      patch(problem, notice("bad", explain(error)));
      input.select();
    }
  }

  setTitle("Sign in");
  root.append(
    h(
      "form.card.stack.sign-in",
      { onsubmit },
      logo(40),
      h("h1", "Sign in to Paceline"),
      field("Token", input),
      problem,
      h("button.button.primary", "Sign in"),
      h(
        "p.muted",
        "Your administrator gives you a token. If you run the service yourself, ",
        h("code", "paceline up"),
        " says how to get in.",
      ),
    ),
  );
  input.focus();
}
