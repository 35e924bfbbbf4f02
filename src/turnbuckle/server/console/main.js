// Signing in, moving between pages, and the inbox, whose count shows on all of them.

import { get, repeat, token } from "./api.js";
import { receiptsPage, runtimesPage } from "./audit.js";
import { callList } from "./calls.js";
import { empty, fill, form, h, prose } from "./dom.js";
import { sessionPage, sessionsPage } from "./sessions.js";

const $ = (selector) => document.querySelector(selector);
const PAGES = new Map([
  ["inbox", inboxPage],
  ["sessions", (context) => (context.id ? sessionPage(context) : sessionsPage(context))],
  ["receipts", receiptsPage],
  ["runtimes", runtimesPage],
]);

let me = null;
let leaving = new AbortController();
let showInbox = null;

function inboxPage({ signal }) {
  const [calls, remark] = [callList(me), h("div")];
  showInbox = ({ sessions, more }) => {
    calls.update(sessions);
    fill(
      remark,
      !sessions.length && empty("Nothing is waiting for an answer."),
      more && h("p.muted", "More are waiting, and will appear as these are answered."),
    );
  };
  signal.addEventListener("abort", () => (showInbox = null));
  return [h("h1", "Inbox"), h("p.lead", "Calls that wait for a person, oldest first."), calls.element, remark];
}

async function checkInbox() {
  const { signal } = leaving;
  const inbox = await get("pending", {}, signal).catch(() => null);
  if (signal.aborted) return;
  $("#offline").hidden = Boolean(inbox);
  if (!inbox) return;
  const count = inbox.sessions.reduce((sum, session) => sum + session.calls.length, 0);
  $("#count").textContent = `${count}${inbox.more ? "+" : ""}`;
  $("#count").hidden = !count;
  document.title = count ? `(${$("#count").textContent}) Turnbuckle` : "Turnbuckle";
  showInbox?.(inbox);
}

function signInPage() {
  const secret = h("input", { type: "password", required: true, autocomplete: "off" });
  async function submit() {
    token.set(secret.value.replace(/[^!-~]/g, "")); // a paste may bring spaces, and a header cannot hold the rest
    me = await get("me").catch((error) => {
      throw error.status === 401 ? new Error("The server does not know that token.") : error;
    });
    await show();
  }
  requestAnimationFrame(() => secret.focus());
  return form(
    "form.card.sign-in",
    submit,
    h("h1", "Sign in"),
    h("p.lead", "Your token's name goes on the receipt of each call that you answer."),
    h("label", "Token", secret),
    h("button.primary", "Sign in"),
  );
}

async function show() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const [, named, id] = /^#?([^/]*)\/?(.*)$/.exec(location.hash);
  const page = PAGES.has(named) ? named : "inbox";
  $("nav").hidden = $("#account").hidden = !me;
  $("#name").textContent = me?.name ?? "";
  $("#offline").hidden = true;
  for (const anchor of $("nav").children) anchor.ariaCurrent = anchor.hash === `#${page}` ? "page" : null;
  let content;
  try {
    content = me ? await PAGES.get(page)({ me, signal, id: decodeURIComponent(id) }) : signInPage();
  } catch (error) {
    content = h("div.error", { role: "alert" }, prose(error.message));
  }
  if (signal.aborted) return;
  fill($("main"), content).focus({ preventScroll: true });
  scrollTo(0, 0);
  if (me) repeat(signal, page === "inbox" ? 2000 : 5000, checkInbox);
}

function signOut() {
  token.clear();
  if (!me) return;
  me = null;
  document.title = "Turnbuckle";
  show();
}

addEventListener("hashchange", show);
addEventListener("answered", checkInbox);
addEventListener("unauthorized", signOut);
$("#sign-out").addEventListener("click", signOut);
if (token.get()) me = await get("me").catch(() => null);
show();
