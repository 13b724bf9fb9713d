// Questions, and news of what an action did.

import { ApiError } from "./api.js";
import { h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { button, notice, once } from "./widgets.js";

export function toast(text, tone = "good") {
  const shown = h(`p.toast.${tone}`, text);
  document.getElementById("toasts").append(shown);
  setTimeout(() => shown.remove(), tone === "good" ? 4000 : 10_000);
}

/** What to tell the user. An error that is not the API's is a bug, and so also goes to the console. */
export function explain(error) {
  if (!(error instanceof ApiError)) reportError(error);
  return error.fields?.some((each) => each.field) ? error.message : sentence(error.message);
}

export function complain(error) {
  if (error.name !== "AbortError") toast(explain(error), "bad");
}

/** With the form's own labels for the fields that were refused. */
function explainIn(form, error) {
  function line({ field, message }) {
    const control = [...form.elements].find(({ name }) => name && field.split(".").includes(name));
    const label = control?.labels[0]?.querySelector("span")?.textContent ?? field;
    return label ? `${label}: ${message}` : sentence(message);
  }
  return error.fields?.length ? error.fields.map(line).join("\n") : explain(error);
}

/**
 * A modal form. Confirming calls `act(formData, signal)`; if that fails the dialog stays open and says why.
 * Resolves, once it has closed, to whether it was done. What has been sent cannot be taken back, so it can be dismissed
 * meanwhile only if `act` is `stoppable` by its signal. If Escape closes it even so, the outcome is still waited for.
 */
export async function ask({ title, body, confirm, dismiss = "Cancel", kind = "primary", act, stoppable = false }) {
  const closed = new AbortController();
  const problem = h("div", { role: "alert" });
  const go = h(`button.button.${kind}`, confirm);
  const leave = button(dismiss, () => dialog.close());
  const actions = h("div.actions", dismiss && leave, go);
  const form = h("form.stack", { onsubmit }, h("h2", { id: "dialog-title" }, title), body, problem, actions);
  const dialog = h("dialog.card", { "aria-labelledby": "dialog-title" }, form);
  let done = false;

  function onsubmit(event) {
    event.preventDefault();
    once(go, () => (done = attempt()));
  }

  async function attempt() {
    leave.disabled = !stoppable;
    patch(problem);
    try {
      await act?.(new FormData(form), closed.signal);
      dialog.close();
      return true;
    } catch (error) {
      if (dialog.open) patch(problem, notice("bad", explainIn(form, error)));
      else complain(error);
      leave.disabled = false;
      return false;
    }
  }

  document.body.append(dialog);
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  closed.abort();
  dialog.remove();
  return done;
}

/** For what cannot be undone. */
export const askToDestroy = (question) => ask({ dismiss: "Keep it", kind: "destructive", ...question });

export const closeDialogs = () => document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
