// Requests to the API server. Not @kubernetes/client-node: it reads files synchronously, cannot stop a
// credential plugin, ignores HTTPS_PROXY, and takes more memory than all the rest of the daemon.
import { once } from "node:events";
import http from "node:http";
import https from "node:https";
import { setTimeout as sleep } from "node:timers/promises";
import { checkServerIdentity, createSecureContext } from "node:tls";
import { isDeepStrictEqual } from "node:util";
import { HttpsProxyAgent } from "hpagent";
import { version } from "../../package.ts";
import { errnoOf } from "../util/errors.ts";
import { escapeName } from "../util/escape.ts";
import type { Access, Credential } from "./access.ts";
import { ExecPlugin } from "./exec-plugin.ts";
import { bareHost, proxyFromEnvironment } from "./https-proxy.ts";
import { SharedCall, timeUp, untilAborted } from "./shared-call.ts";
import { AnswerTooLarge, codeOf, PodUnreadable } from "./unreadable.ts";

export const requestLimitMs = 20_000;
const maxAnswerMiB = 16;
/** Parsed, a value may take 50 times its bytes. No object that etcd can store has this many. */
const maxAnswerValues = 1_000_000;
const maxRetryAfterSeconds = 60;
const pooling = { keepAlive: true, timeout: 30_000 };

interface ApiRequest {
  path: string;
  /** What is asked for, in words, for a failure's message. */
  what: string;
  /** Makes it a POST. */
  body?: object;
  /** The body of a PATCH is a JSON Patch. */
  method?: "DELETE" | "PATCH";
  /** Adds the server's own words to a refusal. They are for a person's terminal, and never for a log or an event. */
  explain?: boolean;
}

/** The way to one API server with one set of files. */
class Connection {
  readonly plugin?: ExecPlugin;
  readonly #proxy?: string;
  #pool?: { cert?: string; agent: http.Agent };

  constructor(
    readonly access: Access,
    env: NodeJS.ProcessEnv,
    readonly maxSockets: number,
  ) {
    this.plugin = access.exec && new ExecPlugin(access.exec, env);
    this.#proxy = access.proxyUrl ?? proxyFromEnvironment(new URL(access.server), env);
    if (this.#proxy && !/^https?:/i.test(this.#proxy)) {
      throw new PodUnreadable("the proxy to the API server must be an http or https one");
    }
  }

  async credential(signal: AbortSignal): Promise<Credential> {
    return this.plugin?.credential(signal) ?? this.access.credential;
  }

  /** Resolves once the headers have come. */
  async send(
    request: ApiRequest,
    credential: Credential,
    signal: AbortSignal,
  ): Promise<http.IncomingMessage> {
    const url = new URL(this.access.server.replace(/\/+$/, "") + request.path);
    const pending = (url.protocol === "http:" ? http : https).request(url, {
      method: request.method ?? (request.body ? "POST" : "GET"),
      agent: this.#agentFor(url, credential),
      signal,
      headers: {
        accept: "application/json",
        "user-agent": `volready/${version}`,
        ...(request.body && { "content-type": "application/json" }),
        ...(request.method === "PATCH" && { "content-type": "application/json-patch+json" }),
        ...(credential.token && { authorization: `Bearer ${credential.token}` }),
      },
    });
    // An error after the headers reaches the reader of the body too.
    pending.on("error", () => {}).end(request.body && JSON.stringify(request.body));
    try {
      return (await once(pending, "response"))[0];
    } catch (error) {
      // The server closed an idle connection just as it was taken.
      if (pending.reusedSocket && errnoOf(error) === "ECONNRESET")
        return this.send(request, credential, signal);
      throw error;
    }
  }

  close(): void {
    this.plugin?.close();
    this.#pool?.agent.destroy();
  }

  /** An agent that is replaced finishes its requests, and its idle connections time out. */
  #agentFor(url: URL, credential: Credential): http.Agent {
    const { cert, key } = credential.cert ? credential : this.access.credential;
    if (this.#pool && this.#pool.cert === cert) return this.#pool.agent;
    const { ca, insecure, serverName } = this.access;
    const options: https.AgentOptions = {
      ...pooling,
      maxSockets: this.maxSockets,
      // Without this, each connection would parse the key and the certificates again.
      secureContext: createSecureContext({
        ca,
        cert,
        key,
        // Go takes an intermediate CA as a root of trust; OpenSSL must be told to.
        allowPartialTrustChain: true,
      }),
      rejectUnauthorized: !insecure,
      ...(serverName && { servername: serverName }),
      checkServerIdentity: (_, peer) => checkServerIdentity(serverName ?? bareHost(url.hostname), peer),
    };
    let agent: http.Agent;
    if (url.protocol === "http:") agent = new http.Agent({ ...pooling, maxSockets: this.maxSockets });
    else if (this.#proxy) agent = new HttpsProxyAgent({ ...options, proxy: this.#proxy });
    else agent = new https.Agent(options);
    this.#pool = { cert, agent };
    return agent;
  }
}

/** Counts the commas and opening brackets outside strings, since JSON.parse can be neither limited nor stopped. */
function hasTooManyValues(json: Buffer): boolean {
  if (json.length <= maxAnswerValues) return false;
  const [quote, backslash, comma, bracket, brace] = Buffer.from('"\\,[{');
  let values = 0;
  let isInString = false;
  for (let at = 0; at < json.length && values <= maxAnswerValues; at++) {
    const byte = json[at];
    if (byte === quote) isInString = !isInString;
    else if (byte === backslash) at++;
    else if (!isInString && (byte === comma || byte === bracket || byte === brace)) values++;
  }
  return values > maxAnswerValues;
}

/** The JSON documents in an answer. There is only one, but in a watch, where each takes a line. */
async function* documentsIn<T>(response: http.IncomingMessage, what: string, oneEachLine: boolean) {
  let parts: Buffer[] = [];
  let length = 0;
  const take = (last: Buffer): T => {
    const json = Buffer.concat([...parts, last]);
    parts = [];
    length = 0;
    if (hasTooManyValues(json)) throw new AnswerTooLarge(`the answer for ${what} has over a million values`);
    return JSON.parse(json.toString());
  };
  for await (let chunk of response as AsyncIterable<Buffer>) {
    for (let end = oneEachLine ? chunk.indexOf("\n") : -1; end >= 0; end = chunk.indexOf("\n")) {
      yield take(chunk.subarray(0, end));
      chunk = chunk.subarray(end + 1);
    }
    parts.push(chunk);
    length += chunk.length;
    if (length > maxAnswerMiB << 20)
      throw new AnswerTooLarge(`the answer for ${what} exceeds ${maxAnswerMiB} MiB`);
  }
  if (length > 0) yield take(Buffer.alloc(0));
}

async function wordsOf(refusal: http.IncomingMessage, what: string): Promise<string> {
  const status = await documentsIn<{ message?: string }>(refusal, what, false)
    .next()
    .catch(() => undefined);
  return status?.value?.message ? `: ${escapeName(String(status.value.message).slice(0, 1000))}` : "";
}

/** Every method throws only `PodUnreadable`. */
export class ApiClient {
  readonly #connect: SharedCall<Connection>;
  #connection?: Connection;
  #closed = false;
  /** After the answer 429, no request is sent before this time. */
  #throttledUntil = 0;

  constructor(readAccess: () => Promise<Access>, env: NodeJS.ProcessEnv, maxSockets = 8) {
    this.#connect = new SharedCall(async () => {
      const access = await readAccess();
      if (this.#closed) throw new PodUnreadable("the connection to the API server was closed");
      if (!this.#connection || !isDeepStrictEqual(this.#connection.access, access)) {
        this.#connection = new Connection(access, env, maxSockets);
      }
      return this.#connection;
    }, requestLimitMs);
  }

  credential(signal: AbortSignal): Promise<Credential> {
    return this.#using(signal, (connection) => connection.credential(signal));
  }

  request<T>(request: ApiRequest, signal: AbortSignal): Promise<T> {
    return this.#using(signal, async (connection) => {
      const response = await this.#open(connection, request, signal);
      for await (const document of documentsIn<T>(response, request.what, false)) return document;
      throw new PodUnreadable(`the answer for ${request.what} is empty`);
    });
  }

  /** Passes on each event of a watch. Resolves when the server ends the watch. */
  watch<T>(request: ApiRequest, onEvent: (event: T) => void, signal: AbortSignal): Promise<void> {
    return this.#using(signal, async (connection) => {
      const response = await this.#open(connection, request, signal);
      for await (const event of documentsIn<T>(response, request.what, true)) {
        // Events that had arrived before the abort are still in the stream's buffer.
        signal.throwIfAborted();
        onEvent(event);
      }
    });
  }

  close(): void {
    this.#closed = true;
    this.#connection?.close();
  }

  /** Resolves with a successful response. A read that is throttled is sent again when the server says. */
  async #open(
    connection: Connection,
    request: ApiRequest,
    signal: AbortSignal,
  ): Promise<http.IncomingMessage> {
    const refusal = (status: number, words = "") =>
      new PodUnreadable(`the API server answered ${status} for ${request.what}${words}`, status);
    for (let mayRenew = true; ; ) {
      const pauseMs = this.#throttledUntil - performance.now();
      if (pauseMs > 0) await sleep(pauseMs, undefined, { signal }).catch(() => Promise.reject(refusal(429)));
      const credential = await connection.credential(signal);
      const response = await untilAborted(connection.send(request, credential, signal), signal);
      const { statusCode = 0, headers } = response;
      if (statusCode < 300) return response;
      const words = request.explain ? await wordsOf(response, request.what) : "";
      response.on("error", () => {}).resume();
      if (statusCode === 429 && !request.body) {
        const seconds = Math.min(Math.max(Number(headers["retry-after"]) || 1, 1), maxRetryAfterSeconds);
        this.#throttledUntil = performance.now() + seconds * 1000;
      } else if (statusCode === 401 && connection.plugin && mayRenew) {
        connection.plugin.forget(credential);
        mayRenew = false;
      } else throw refusal(statusCode, words);
    }
  }

  async #using<T>(signal: AbortSignal, use: (connection: Connection) => Promise<T>): Promise<T> {
    try {
      return await use(await this.#connect.join(signal));
    } catch (error) {
      if (error instanceof PodUnreadable) throw error;
      if (signal.aborted) throw timeUp();
      throw new PodUnreadable(`the request to the API server failed (${codeOf(error)})`);
    }
  }
}

/** A path with each name escaped, since some come from a pod's author. */
export const apiPath = (fixed: TemplateStringsArray, ...names: string[]): string =>
  String.raw(fixed, ...names.map(encodeURIComponent));
