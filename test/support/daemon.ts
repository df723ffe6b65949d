// Starts the real daemon (dist/cli.cjs, so build first) with a scratch socket, state directory and config.
//
//   const daemon = await startDaemon({ allowedPaths: [`${scratch}/*`] });   // any config keys
//   const { status, body } = await daemon.call("POST", "/v1/prepare", { path, group: 2000 });
//   await daemon.stop();                                                     // SIGTERM, then removes its files
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { request } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { stringify } from "yaml";

export const cliFile = join(import.meta.dirname, "../../dist/cli.cjs");

// biome-ignore lint/suspicious/noExplicitAny: tests assert on the shape of what arrives
export type Json = any;

export interface DaemonOptions {
  /** Reuse the `home` of an earlier daemon, to restart it. It is then the caller's to remove. */
  home?: string;
  env?: Record<string, string>;
  /** A command that execs the daemon, such as ["prlimit", "--nofile=128"]. */
  wrapper?: string[];
  /** Another copy of dist/cli.cjs. */
  program?: string;
}

export type Daemon = Awaited<ReturnType<typeof startDaemon>>;

export async function startDaemon(config: Json = {}, options: DaemonOptions = {}) {
  const home = options.home ?? mkdtempSync(join(tmpdir(), "volready-daemon-"));
  const removeHome = () => options.home || rmSync(home, { recursive: true, force: true });
  const socket: string = config.socket ?? join(home, "volready.sock");
  const stateDir: string = config.stateDir ?? join(home, "state");
  const configFile = join(home, "config.yaml");
  const quota = { projectsFile: join(home, "projects"), projidFile: join(home, "projid"), ...config.quota };
  writeFileSync(configFile, stringify({ allowedPaths: [], ...config, socket, stateDir, quota }));

  const { VOLREADY_SOCKET, VOLREADY_STATE_DIR, NOTIFY_SOCKET, ...env } = process.env;
  const [command, ...args] = [
    ...(options.wrapper ?? []),
    process.execPath,
    options.program ?? cliFile,
    "serve",
    "--config",
    configFile,
  ];
  const child = spawn(command, args, {
    env: { ...env, ...options.env },
    stdio: ["ignore", "ignore", "pipe"],
  });
  const exited = once(child, "close").then(([code, signal]) => ({ code, signal }));

  const lines: string[] = [];
  const logs = (): Json[] => lines.filter((line) => line.startsWith("{")).map((line) => JSON.parse(line));
  const ready = await new Promise<Json>((resolve, reject) => {
    createInterface({ input: child.stderr }).on("line", (line) => {
      lines.push(line);
      if (line.includes('"msg":"ready"')) resolve(JSON.parse(line));
    });
    void exited.then(({ code }) => reject(new Error(`the daemon exited with ${code}:\n${lines.join("\n")}`)));
  }).catch((error) => {
    removeHome();
    throw error;
  });

  /** Sends a signal, and waits for the daemon to exit. Its files stay. */
  const kill = (signal: NodeJS.Signals) => {
    child.kill(signal);
    return exited;
  };

  return {
    pid: child.pid as number,
    home,
    socket,
    stateDir,
    configFile,
    /** "HOST:PORT" of `metrics.listen`; port 0 there picks a free one. */
    metricsAddress: ready.metrics as string | undefined,
    /** Every log line so far, parsed. */
    logs,
    /** All of standard error so far. */
    stderr: () => lines.join("\n"),
    call: (method: string, route: string, body?: unknown) => callSocket(socket, method, route, body),
    metrics: async (): Promise<string> => (await callSocket(socket, "GET", "/metrics")).body,
    kill,
    async stop() {
      const exit = await kill("SIGTERM");
      removeHome();
      return exit;
    },
  };
}

/** One HTTP call. A JSON answer is parsed. */
export function callSocket(socketPath: string, method: string, path: string, body?: unknown) {
  return new Promise<{ status: number; body: Json }>((resolve, reject) => {
    const headers = body === undefined ? {} : { "content-type": "application/json" };
    request({ socketPath, method, path, headers, agent: false }, (response) => {
      const isJson = response.headers["content-type"]?.includes("json");
      response
        .toArray()
        .then((chunks) => Buffer.concat(chunks).toString())
        .then((text) => resolve({ status: response.statusCode ?? 0, body: isJson ? JSON.parse(text) : text }))
        .catch(reject);
    })
      .on("error", reject)
      .end(body === undefined ? undefined : JSON.stringify(body));
  });
}

/** The sum of the samples of `name` whose labels include `labels`, in Prometheus' text format. */
export function metricValue(text: string, name: string, labels: Record<string, string> = {}): number {
  return text
    .split("\n")
    .filter((line) => line.startsWith(`${name}{`) || line.startsWith(`${name} `))
    .filter((line) => Object.entries(labels).every(([key, value]) => line.includes(`${key}="${value}"`)))
    .reduce((sum, line) => sum + Number(line.slice(line.lastIndexOf(" "))), 0);
}
