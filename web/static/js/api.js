// Calls the server's API.

const CSRF = document.querySelector("meta[name=csrf-token]").content;

// An error whose message is shown to the user.
export class UserError extends Error {
  constructor(cause, status = 0) {
    super(cause.charAt(0).toUpperCase() + cause.slice(1) + (/[.?!]$/.test(cause) ? "" : "."));
    this.status = status;
  }
}

export const UNREACHABLE = "Gatepost cannot be reached";
export const STATUS_STALE = 412;
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const csrfHeader = () => ["X-CSRF-Token", CSRF];

export function toLogin() {
  location.assign(`/login?${new URLSearchParams({ next: location.pathname + location.search })}`);
}

// With a `version`, the server refuses a change to anything that is no longer that version.
export async function send(method, url, body, signal, version) {
  const headers = [csrfHeader(), ["Content-Type", "application/json"]];
  if (version) headers.push(["If-Match", `"${version}"`]);
  const response = await fetch(url, { method, headers, signal, body: JSON.stringify(body) }).catch((error) => {
    throw signal?.aborted ? error : new UserError(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401 && CSRF) toLogin();
  const answer = await response.json().catch(() => ({})); // A proxy's own errors are not JSON.
  throw new UserError(answer.error ?? `Gatepost answered with status ${response.status}`, response.status);
}

export const call = async (...request) => (await send(...request)).json();

export async function* chunks(response) {
  const reader = response.body.getReader();
  for (let read = await reader.read(); !read.done; read = await reader.read()) yield read.value;
}

// Yields each value of a response that has one JSON value on each line.
export async function* lines(response) {
  const decoder = new TextDecoder();
  let rest = "";
  for await (const chunk of chunks(response)) {
    const complete = (rest + decoder.decode(chunk, { stream: true })).split("\n");
    rest = complete.pop();
    for (const value of complete.map((line) => JSON.parse(line))) {
      if (value.error) throw new UserError(value.error);
      yield value;
    }
  }
}
