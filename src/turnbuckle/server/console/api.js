// Talking to the server. Addresses are relative, so the console works under any prefix.

import { stored } from "./storage.js";

const REPLY_SECONDS = 15;
const STREAM_SILENCE_SECONDS = 40; // The server sends a heartbeat every 15.

/** Only ever sent in a header. */
export const token = stored("token");

/** JSON, with each number kept as it was written: rounding one would misstate what is being approved. */
export function parse(text) {
  return JSON.parse(text, (_, value, context) =>
    typeof value === "number" && context && context.source !== String(value) ? JSON.rawJSON(context.source) : value,
  );
}

/** 256 random bits, in the alphabet that both PKCE and a header allow. */
export const randomKey = () => base64url(crypto.getRandomValues(new Uint8Array(32)));

export const base64url = (bytes) =>
  btoa(String.fromCharCode(...bytes))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");

/** Leaves out empty values, and repeats the name for each value of a list. */
export const queryOf = (values) =>
  new URLSearchParams(
    Object.entries(values).flatMap(([name, value]) =>
      [value]
        .flat()
        .filter(Boolean)
        .map((each) => [name, each]),
    ),
  );

/**
 * Sends a request, and gives what `read(response, heard)` makes of the reply. It gives up after `patience`
 * seconds, which `heard()` starts afresh. A refusal is thrown with its `status` and the server's fields.
 */
async function exchange(path, { query = {}, body, headers = {}, signal, patience = REPLY_SECONDS }, read) {
  const silence = new AbortController();
  let timer;
  function heard() {
    clearTimeout(timer);
    if (patience) timer = setTimeout(() => silence.abort(), patience * 1000);
  }
  const secret = token.get();
  try {
    heard();
    const response = await fetch(new URL(`${path}?${queryOf(query)}`, new URL("v1/", location.href)), {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers: {
        ...headers,
        ...(body && { "Content-Type": "application/json" }),
        ...(secret && { Authorization: `Bearer ${secret}` }),
      },
      signal: AbortSignal.any([silence.signal, signal].filter(Boolean)),
    });
    if (response.ok) return await read(response, heard);
    const problem = await response.json().catch(() => ({}));
    const message = problem.message ?? `The server answered ${response.status}.`;
    if (response.status === 401) dispatchEvent(new CustomEvent("unauthorized", { detail: message }));
    throw Object.assign(new Error(message), problem, { status: response.status });
  } catch (error) {
    if (error.status || signal?.aborted) throw error;
    const what = silence.signal.aborted ? `has not answered for ${patience} seconds` : "cannot be reached";
    throw new Error(`The server ${what}.`, { cause: error });
  } finally {
    clearTimeout(timer);
  }
}

/** Whether a request that failed may still have been carried out: its reply was lost, here or at a proxy. */
export const mayHaveArrived = (error) => !error.error;

const json = async (response) => parse(await response.text());

export const get = (path, query, signal) => exchange(path, { query, signal }, json);

export const post = (path, body, options) => exchange(path, { body, ...options }, json);

/** A link cannot carry the token, so the file is fetched whole and then saved. */
export async function download(path, query, name) {
  const href = URL.createObjectURL(await exchange(path, { query, patience: null }, (response) => response.blob()));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Calls `onPiece` with each piece of the reply that ends in `separator`. */
export function stream(path, options, separator, onPiece) {
  return exchange(path, { patience: STREAM_SILENCE_SECONDS, ...options }, async (response, heard) => {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unread = "";
    for (let chunk; !(chunk = await reader.read()).done; heard()) {
      const pieces = (unread + chunk.value).split(separator);
      unread = pieces.pop();
      for (const piece of pieces) onPiece(piece);
    }
  });
}

const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

/** Calls `step` after each pause, until `signal` aborts. While it fails, the page says that it is stale. */
export async function poll(signal, seconds, step) {
  while ((await pause(seconds), !signal.aborted)) {
    const problem = await step().then(
      () => null,
      (error) => error.message,
    );
    if (!signal.aborted) dispatchEvent(new CustomEvent("polled", { detail: { step, problem } }));
  }
}

/** Follows a session, reconnecting from the last event. EventSource will not do: it cannot send a header. */
export async function follow(sessionId, signal, onEvent, onTrouble) {
  const options = { query: { session_id: sessionId, follow: true }, headers: {}, signal };
  function onFrame(frame) {
    onTrouble(null);
    const [, id, kind, data] = /^id: (\S+)\nevent: (\S+)\ndata: (.*)$/s.exec(frame) ?? [];
    if (!id) return;
    options.headers["Last-Event-ID"] = id;
    onEvent(kind, parse(data));
  }
  for (; !signal.aborted; await pause(1)) {
    try {
      await stream("events", options, "\n\n", onFrame);
    } catch (error) {
      if (!signal.aborted) onTrouble(error.status ? error.message : "The stream broke off. Reconnecting.");
    }
  }
}
