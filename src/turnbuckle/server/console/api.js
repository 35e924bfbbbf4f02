// Talking to the server. Addresses are relative, so the console works under any prefix.

const KEY = `turnbuckle:${location.pathname}`;

/** Kept for this tab alone, and only ever sent in a header. */
export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (secret) => sessionStorage.setItem(KEY, secret),
  clear: () => sessionStorage.removeItem(KEY),
};

/** JSON, with each number kept as it was written: rounding one would misstate what is being approved. */
export function parse(text) {
  return JSON.parse(text, (_, value, context) =>
    typeof value === "number" && context && context.source !== String(value) ? JSON.rawJSON(context.source) : value,
  );
}

async function request(path, query, options) {
  const address = new URL(`v1/${path}?${new URLSearchParams(query)}`, location.href);
  const headers = { ...options.headers, Authorization: `Bearer ${token.get()}` };
  let response;
  try {
    response = await fetch(address, { ...options, headers });
  } catch (error) {
    throw options.signal?.aborted ? error : new Error("The server cannot be reached.");
  }
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  const problem = await response.json().catch(() => ({ message: `The server answered ${response.status}.` }));
  throw Object.assign(new Error(problem.message), { status: response.status });
}

export async function get(path, query = {}, signal = undefined) {
  return parse(await (await request(path, query, { signal })).text());
}

export async function post(path, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return parse(await (await request(path, {}, options)).text());
}

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Calls `step` until `signal` aborts, with a pause after each. */
export async function repeat(signal, milliseconds, step) {
  while (!signal.aborted) {
    await step();
    await pause(milliseconds);
  }
}

/** Follows a session, reconnecting from the last event. EventSource will not do: it cannot send a header. */
export function follow(sessionId, signal, onEvent, onTrouble) {
  const headers = {};
  return repeat(signal, 1000, async () => {
    try {
      const response = await request("events", { session_id: sessionId, follow: true }, { signal, headers });
      onTrouble(null);
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      let unread = "";
      for (let chunk; !(chunk = await reader.read()).done; ) {
        const frames = (unread + chunk.value).split("\n\n");
        unread = frames.pop();
        for (const frame of frames) {
          const [, id, kind, data] = /^id: (\S+)\nevent: (\S+)\ndata: (.*)$/s.exec(frame) ?? [];
          if (!id) continue;
          headers["Last-Event-ID"] = id;
          onEvent(kind, parse(data));
        }
      }
    } catch (error) {
      if (!signal.aborted) onTrouble(error.status ? error.message : "The stream broke off. Reconnecting.");
    }
  });
}
