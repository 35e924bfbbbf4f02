// Moving between pages, and what shows on all of them: who is signed in, the inbox's count and a lost server.
//
// A page is an async function of {me, page, id, query, signal}. It resolves to its content once that is
// complete, so that the reader's place can be restored, and it stops its work when `signal` aborts.

import { get, poll, token } from "./api.js";
import { fill, h } from "./dom.js";
import { inboxPage } from "./inbox.js";
import { policyPage } from "./policy.js";
import { chainsPage, receiptsPage } from "./receipts.js";
import { runtimesPage } from "./runtimes.js";
import { sessionPage } from "./session.js";
import { sessionsPage } from "./sessions.js";
import { restoreSignIn, signInPage, whySignedOut } from "./sign-in.js";
import { forgetEverything } from "./storage.js";
import { problem } from "./text.js";

const $ = (selector) => document.querySelector(selector);
const PAGES = new Map([
  ["inbox", inboxPage],
  ["sessions", (context) => (context.id ? sessionPage : sessionsPage)(context)],
  ["receipts", (context) => (context.id ? chainsPage : receiptsPage)(context)],
  ["policy", policyPage],
  ["runtimes", runtimesPage],
]);

const main = $("main");
const failingPolls = new Map();
let me = null;
let leaving = new AbortController();

function showCount(total) {
  $("#count").textContent = total > 99 ? "99+" : total;
  $("#count").hidden = !total;
  document.title = total ? `(${$("#count").textContent}) Turnbuckle` : "Turnbuckle";
}

const countWaiting = async () => showCount((await get("calls", { limit: 1 }, leaving.signal)).total);

function showFailingPolls() {
  const [message] = failingPolls.values();
  $("#offline").hidden = !message;
  $("#offline").textContent = message ? `${message} What you see may be out of date.` : "";
}

function showHeader(page) {
  $("nav").hidden = $("#account").hidden = !me;
  $("#name").textContent = [me?.name, me?.tenant].filter(Boolean).join(" · ");
  $("#name").title = me?.roles.length ? `Roles: ${me.roles.join(", ")}` : "";
  $("#sign-out").hidden = !token.get(); // The application's own cookie is not ours to remove.
  $("nav [href='#policy']").hidden = me?.sees === "own";
  for (const anchor of $("nav").children) anchor.ariaCurrent = anchor.hash === `#${page}` ? "page" : null;
  if (!me) showCount(0);
}

/** Shows the page that the address names. `reason` is why nobody is signed in. */
async function show(reason) {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const [, named, id, search] = /^#?([^/?]*)\/?([^?]*)\??(.*)$/.exec(location.hash);
  const page = PAGES.has(named) ? named : "inbox";
  const searchedFrom = document.activeElement.closest(".filters") && document.activeElement.name;
  showHeader(page);
  failingPolls.clear();
  showFailingPolls();
  main.inert = true;
  let content;
  try {
    const query = Object.fromEntries(new URLSearchParams(search));
    content = me
      ? await PAGES.get(page)({ me, page, id: decodeURIComponent(id), query, signal })
      : await signInPage({ signal, reason, onSignedIn: (who) => ((me = who), show()) });
  } catch (error) {
    content = h("div.failure", problem(error.message), h("button", { onclick: () => location.reload() }, "Try again"));
  }
  if (signal.aborted) return;
  fill(main, content).inert = false;
  const start = (searchedFrom && $(`.filters [name=${searchedFrom}]`)) || $("[data-start]") || main;
  start.focus({ preventScroll: true });
  scrollTo(0, (me && history.state?.scroll) ?? ($("[data-starts-at-end]") ? document.body.scrollHeight : 0));
  if (!me) return;
  countWaiting().catch(() => {}); // The poll reports a failure that lasts.
  poll(signal, 5, countWaiting);
}

function signOut(reason) {
  me = null;
  fill(main);
  show(reason);
}

function rememberPlace() {
  if (me && !main.inert) history.replaceState({ scroll: scrollY }, "");
}

function focusSearch(event) {
  if (event.key !== "/" || event.target.matches("input, textarea, select") || !$("[type=search]")) return;
  event.preventDefault();
  $("[type=search]").focus();
}

history.scrollRestoration = "manual";
addEventListener("scrollend", rememberPlace);
addEventListener("click", rememberPlace, { capture: true });
addEventListener("beforeunload", rememberPlace);
addEventListener("keydown", focusSearch);
addEventListener("answered", () => countWaiting().catch(() => {}));
addEventListener("polled", ({ detail: { step, problem } }) => {
  if (problem) failingPolls.set(step, problem);
  else failingPolls.delete(step);
  showFailingPolls();
});
addEventListener("unauthorized", ({ detail }) => {
  token.clear();
  if (me) signOut(whySignedOut(detail));
});
$("#sign-out").addEventListener("click", () => {
  forgetEverything();
  signOut();
});

let reason;
try {
  me = await restoreSignIn();
} catch (error) {
  reason = error.message;
}
addEventListener("hashchange", () => show());
show(reason);
