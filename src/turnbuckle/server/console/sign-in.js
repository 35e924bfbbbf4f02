// Signing in: by a token, at an OpenID Connect provider with PKCE, or by the application's own cookie.

import { base64url, get, post, randomKey, token } from "./api.js";
import { attempt, field, form } from "./controls.js";
import { h } from "./dom.js";
import { stored } from "./storage.js";
import { problem } from "./text.js";

/** The sign-in that this tab began: its state, its PKCE verifier, and the page to come back to. */
const begun = stored("sign-in");

const redirectUri = () => location.origin + location.pathname;

const whoAmI = async () => ({ sees: "all", roles: [], ...(await get("me")) });

async function goToProvider({ authorization_endpoint, client_id, scope }) {
  if (!isSecureContext) throw new Error("Signing in with a provider needs the console to be served over https.");
  const [state, verifier] = [randomKey(), randomKey()];
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(verifier));
  const request = {
    response_type: "code",
    client_id,
    scope,
    redirect_uri: redirectUri(),
    state,
    code_challenge: base64url(new Uint8Array(digest)),
    code_challenge_method: "S256",
  };
  const destination = new URL(authorization_endpoint);
  for (const [name, value] of Object.entries(request)) destination.searchParams.set(name, value);
  begun.set({ state, verifier, hash: location.hash });
  location.assign(destination);
}

async function comeBackFromProvider(reply) {
  const { state, verifier, hash = "" } = begun.get() ?? {};
  begun.clear();
  history.replaceState(null, "", location.pathname + hash);
  if (state && reply.has("error")) {
    throw new Error(`The provider refused the sign-in: ${reply.get("error_description") ?? reply.get("error")}`);
  }
  if (!state || reply.get("state") !== state) throw new Error("That sign-in did not begin in this tab. Sign in again.");
  const body = { code: reply.get("code"), code_verifier: verifier, redirect_uri: redirectUri() };
  token.set((await post("../sign-in", body)).token);
}

/** Who is signed in as the page loads, or null. Throws the reason if a sign-in has failed or ended. */
export async function restoreSignIn() {
  const reply = new URLSearchParams(location.search);
  if (reply.has("code") || reply.has("error")) await comeBackFromProvider(reply);
  const hadToken = Boolean(token.get());
  if (!hadToken && !(await get("../sign-in")).application) return null;
  return whoAmI().catch((error) => {
    if (error.status !== 401) throw error;
    if (hadToken) throw new Error(whySignedOut(error.message));
    return null;
  });
}

/** The server's reason for refusing a JWT is written for a person. For any other token it has none to give. */
export const whySignedOut = (message) =>
  `You were signed out. ${message.includes("Bearer") ? "The server no longer accepts your sign-in." : message}`;

export async function signInPage({ signal, reason, onSignedIn }) {
  const methods = await get("../sign-in", {}, signal);
  const hasProvider = Boolean(methods.authorization_endpoint);
  const secret = h("input", { type: "password", required: true, autocomplete: "off", "data-start": !hasProvider });
  async function submit() {
    remark?.remove();
    token.set(secret.value.replace(/[^!-~]/g, "")); // a paste may bring spaces, and a header cannot hold the rest
    const me = await whoAmI().catch((error) => {
      throw error.status === 401 ? new Error("The server does not know that token.") : error;
    });
    await onSignedIn(me);
  }
  const remark = (reason ?? methods.problem) ? problem(reason ?? methods.problem) : null;
  const onclick = () => attempt(page, () => goToProvider(methods));
  const page = h(
    "div.card.sign-in",
    h("h1", "Sign in"),
    h("p.muted", "Your name goes on the receipt of each call that you answer."),
    remark,
    hasProvider && h("button.primary", { onclick, "data-start": true }, "Sign in with single sign-on"),
    methods.application && h("p", "If you have an account in this site's application, sign in there and reload."),
    methods.token &&
      form("form.stack", submit, field("Token", secret), h(hasProvider ? "button" : "button.primary", "Sign in")),
  );
  return page;
}
