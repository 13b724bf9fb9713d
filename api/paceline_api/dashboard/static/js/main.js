// Signs in, and shows the page that the address names.

import { addressPath, addressQuery } from "./address.js";
import { request } from "./api.js";
import { drawBar } from "./bar.js";
import { ask, closeDialogs, explain, toast } from "./dialogs.js";
import { h } from "./dom.js";
import { channelsPage } from "./pages/channels.js";
import { comparePage } from "./pages/compare.js";
import { datasetsPage } from "./pages/datasets.js";
import { jobPage } from "./pages/job/page.js";
import { jobsPage } from "./pages/jobs.js";
import { modelsPage } from "./pages/models/list.js";
import { modelPage } from "./pages/models/page.js";
import { newJobPage } from "./pages/new-job.js";
import { projectsPage } from "./pages/projects.js";
import { signInPage, whoIs } from "./pages/sign-in.js";
import { sweepPage } from "./pages/sweep/page.js";
import { usagePage } from "./pages/usage.js";
import { usersPage } from "./pages/users.js";
import { workerSystemPage } from "./pages/worker-system.js";
import { workerTokensPage } from "./pages/worker-tokens.js";
import { workersPage } from "./pages/workers.js";
import { signIn, takeLinkedToken, token, watchSession } from "./session.js";
import { latestOnly, persist } from "./timing.js";
import { empty, setTitle } from "./widgets.js";

// A page is `async (root, {me, path, query, signal})`. It may run until the signal is aborted.
const ROUTES = [
  [/^(?:\/|\/jobs)?$/, "jobs", jobsPage],
  [/^\/jobs\/([\w-]+)(?:\/(\w+))?$/, "jobs", jobPage],
  [/^\/sweeps\/([\w-]+)$/, "jobs", sweepPage],
  [/^\/compare$/, "jobs", comparePage],
  [/^\/models$/, "models", modelsPage],
  [/^\/models\/([\w%][\w%.-]*)$/, "models", modelPage],
  [/^\/datasets$/, "datasets", datasetsPage],
  [/^\/workers$/, "workers", workersPage],
  [/^\/workers\/system$/, "workers", workerSystemPage],
  [/^\/workers\/tokens$/, "workers", workerTokensPage],
  [/^\/usage$/, "usage", usagePage],
  [/^\/projects$/, "projects", projectsPage],
  [/^\/users$/, "users", usersPage],
  [/^\/channels$/, "channels", channelsPage],
  [/^\/new$/, "new", newJobPage],
];
const ADMIN_PAGES = [usersPage, channelsPage, workerTokensPage];

const main = document.getElementById("page");
let me = null;
let whySignedOut = null;

function deadEnd(title, why) {
  setTitle(title);
  main.replaceChildren(empty(title, why, h("a.button", { href: "#/jobs" }, "Go to the jobs")));
}

/** Any site can link here with a token of its choosing, so such a link never replaces a session unasked. */
async function followLink(linked, signal) {
  if (linked === token()) return;
  try {
    const { name } = await persist(signal, () => whoIs(linked));
    const body = h("p", "This browser is already signed in. The link that you opened is for ", h("b", name), ".");
    if (token() && !(await ask({ title: "Switch user?", body, confirm: "Switch", dismiss: "Stay as I am" }))) return;
    signIn(linked);
    me = null;
  } catch (error) {
    signal.throwIfAborted();
    if (token()) toast(explain(error), "bad");
    else whySignedOut = explain(error);
  }
}

async function showPage(signal) {
  closeDialogs();
  const linked = takeLinkedToken();
  if (linked) await followLink(linked, signal);
  if (token() && !me) me = await persist(signal, () => request("me", { signal }));

  const address = addressPath();
  const [pattern, section, page] = ROUTES.find(([each]) => each.test(address)) ?? [];
  const root = h("div.stack");
  const navigated = main.firstElementChild?.tagName !== "NOSCRIPT";
  drawBar(me, section);
  main.replaceChildren(root);
  if (navigated) main.focus({ preventScroll: true });
  scrollTo(0, 0);
  if (!me) return signInPage(root, whySignedOut, sessionChanged);
  if (!page) return deadEnd("No such page", "The address may be mistyped.");
  if (ADMIN_PAGES.includes(page) && !me.admin) return deadEnd("Not for you", "This page is the administrator's.");
  await page(root, { me, path: address.match(pattern).slice(1), query: addressQuery(), signal });
}

const show = latestOnly(new AbortController().signal, showPage, (error) =>
  deadEnd(error.status === 404 ? "Not found" : "Something went wrong", explain(error)),
);

function sessionChanged(why) {
  [me, whySignedOut] = [null, why];
  show();
}

watchSession(sessionChanged);
addEventListener("hashchange", () => show());
show();
