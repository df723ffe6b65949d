// Requests to the API server. Not @kubernetes/client-node: it reads files synchronously, cannot stop a
// credential plugin, ignores HTTPS_PROXY, and takes more memory than all the rest of the daemon.
import { once } from "node:events";
import http from "node:http";
import https from "node:https";
import { checkServerIdentity } from "node:tls";
import { isDeepStrictEqual } from "node:util";
import { HttpsProxyAgent } from "hpagent";
import { version } from "../package.ts";
import { errnoOf } from "../util/errors.ts";
import type { Access, Credential } from "./access.ts";
import { ExecPlugin } from "./exec-plugin.ts";
import { bareHost, proxyFromEnvironment } from "./https-proxy.ts";
import { SharedCall, untilAborted } from "./shared-call.ts";
import { codeOf, PodUnreadable } from "./unreadable.ts";

export const requestLimitMs = 20_000;
const maxAnswerMiB = 32;
const pooling = { keepAlive: true, maxSockets: 8, timeout: 30_000 };

export interface ApiRequest {
  path: string;
  /** What is asked for, in words, for a failure's message. */
  what: string;
  /** Makes it a POST. */
  body?: object;
}

/** The way to one API server with one set of files. */
class Connection {
  readonly plugin?: ExecPlugin;
  readonly #proxy?: string;
  #pool?: { cert?: string; agent: http.Agent };

  constructor(
    readonly access: Access,
    env: NodeJS.ProcessEnv,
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

  async send<T>(request: ApiRequest, credential: Credential, signal: AbortSignal): Promise<T> {
    const url = new URL(this.access.server.replace(/\/+$/, "") + request.path);
    const pending = (url.protocol === "http:" ? http : https).request(url, {
      method: request.body ? "POST" : "GET",
      agent: this.#agentFor(url, credential),
      signal,
      headers: {
        accept: "application/json",
        "user-agent": `volready/${version}`,
        ...(request.body && { "content-type": "application/json" }),
        ...(credential.token && { authorization: `Bearer ${credential.token}` }),
      },
    });
    // An error after the headers reaches the reader of the body too.
    pending.on("error", () => {}).end(request.body && JSON.stringify(request.body));
    let response: http.IncomingMessage;
    try {
      [response] = await once(pending, "response");
    } catch (error) {
      // The server closed an idle connection just as it was taken.
      if (pending.reusedSocket && errnoOf(error) === "ECONNRESET")
        return this.send(request, credential, signal);
      throw error;
    }
    const body = await readBody(response, request);
    const { statusCode = 0 } = response;
    if (statusCode < 300) return JSON.parse(body);
    throw new PodUnreadable(`the API server answered ${statusCode} for ${request.what}`, statusCode);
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
      ca,
      cert,
      key,
      // Go takes an intermediate CA as a root of trust; OpenSSL must be told to.
      allowPartialTrustChain: true,
      rejectUnauthorized: !insecure,
      ...(serverName && { servername: serverName }),
      checkServerIdentity: (_, peer) => checkServerIdentity(serverName ?? bareHost(url.hostname), peer),
    };
    let agent: http.Agent;
    if (url.protocol === "http:") agent = new http.Agent(pooling);
    else if (this.#proxy) agent = new HttpsProxyAgent({ ...options, proxy: this.#proxy });
    else agent = new https.Agent(options);
    this.#pool = { cert, agent };
    return agent;
  }
}

async function readBody(response: http.IncomingMessage, { what }: ApiRequest): Promise<string> {
  const chunks: Buffer[] = [];
  let length = 0;
  for await (const chunk of response) {
    length += chunk.length;
    if (length > maxAnswerMiB << 20)
      throw new PodUnreadable(`the answer for ${what} exceeds ${maxAnswerMiB} MiB`);
    chunks.push(chunk);
  }
  return Buffer.concat(chunks).toString();
}

/** Every method throws only `PodUnreadable`. */
export class ApiClient {
  readonly #connect: SharedCall<Connection>;
  #connection?: Connection;
  #closed = false;

  constructor(readAccess: () => Promise<Access>, env: NodeJS.ProcessEnv) {
    this.#connect = new SharedCall(async () => {
      const access = await readAccess();
      if (this.#closed) throw new PodUnreadable("the connection to the API server was closed");
      if (!this.#connection || !isDeepStrictEqual(this.#connection.access, access)) {
        this.#connection = new Connection(access, env);
      }
      return this.#connection;
    }, requestLimitMs);
  }

  credential(signal: AbortSignal): Promise<Credential> {
    return this.#using(signal, (connection) => connection.credential(signal));
  }

  request<T>(request: ApiRequest, signal: AbortSignal): Promise<T> {
    return this.#using(signal, async (connection) => {
      const send = (credential: Credential) =>
        untilAborted(connection.send<T>(request, credential, signal), signal);
      const credential = await connection.credential(signal);
      try {
        return await send(credential);
      } catch (error) {
        if (!connection.plugin || !(error instanceof PodUnreadable) || error.status !== 401) throw error;
        connection.plugin.forget(credential);
        return send(await connection.credential(signal));
      }
    });
  }

  close(): void {
    this.#closed = true;
    this.#connection?.close();
  }

  async #using<T>(signal: AbortSignal, use: (connection: Connection) => Promise<T>): Promise<T> {
    try {
      return await use(await this.#connect.join(signal));
    } catch (error) {
      if (error instanceof PodUnreadable) throw error;
      throw new PodUnreadable(`the request to the API server failed (${codeOf(error)})`);
    }
  }
}

/** A path with each name escaped, since some come from a pod's author. */
export const apiPath = (fixed: TemplateStringsArray, ...names: string[]): string =>
  String.raw(fixed, ...names.map(encodeURIComponent));
