// The reads of a command that a person runs. Unlike the daemon's, they keep whole objects and are made once.
import { homedir } from "node:os";
import { delimiter, join, resolve } from "node:path";
import { messageOf, Refusal } from "../util/errors.ts";
import { fromKubeconfig } from "./access.ts";
import { ApiClient } from "./client.ts";
import { PodUnreadable } from "./unreadable.ts";

/** Where kubectl looks, though kubectl would merge several files. */
function usersKubeconfig(): string {
  const [first, ...others] = (process.env.KUBECONFIG ?? "").split(delimiter).filter(Boolean);
  if (others.length === 0) return first ?? join(homedir(), ".kube/config");
  throw new Refusal("invalid-request", "KUBECONFIG lists several files", {
    remedy: "name one with --kubeconfig",
  });
}

export interface ClusterFlags {
  kubeconfig?: string;
  context?: string;
}

export async function connectAsUser(
  { kubeconfig, context }: ClusterFlags,
  sockets?: number,
): Promise<ApiClient> {
  const access = await fromKubeconfig(resolve(kubeconfig ?? usersKubeconfig()), context).catch((error) => {
    throw new Refusal("invalid-request", messageOf(error), { remedy: "see --kubeconfig and --context" });
  });
  return new ApiClient(async () => access, process.env, sockets);
}

export function refusalOf(error: unknown, remedyIfDenied: string): unknown {
  if (!(error instanceof PodUnreadable)) return error;
  const { status, message } = error;
  if (status === undefined || status === 429 || status >= 500) return new Refusal("unavailable", message);
  return new Refusal("invalid-request", message, { remedy: status === 403 ? remedyIfDenied : undefined });
}

interface Page<T> {
  items?: T[];
  metadata?: { continue?: string };
}

/** Aborted with `signal`, or after a time. Node 20 may collect an `AbortSignal.timeout` that only `any` holds. */
export function withTimeLimit(signal: AbortSignal | undefined, milliseconds: number): AbortSignal {
  const limit = new AbortController();
  setTimeout(() => limit.abort(), milliseconds).unref();
  return signal ? AbortSignal.any([signal, limit.signal]) : limit.signal;
}

export async function listAll<T>(
  client: ApiClient,
  path: string,
  selectors: { labelSelector?: string; fieldSelector?: string },
  signal: AbortSignal,
): Promise<T[]> {
  const query = new URLSearchParams({ ...selectors, limit: "100" });
  const what = `the list of ${path.split("/").pop()}`;
  const all: T[] = [];
  for (;;) {
    const page = await client.request<Page<T>>({ path: `${path}?${query}`, what, explain: true }, signal);
    all.push(...(page.items ?? []));
    if (!page.metadata?.continue) return all;
    query.set("continue", page.metadata.continue);
  }
}

/** Gives a function that reads an object by its path, once. It gives undefined for one that does not exist. */
export function objectReader(client: ApiClient, signal: AbortSignal) {
  const reads = new Map<string, Promise<unknown>>();
  return <T>(path: string): Promise<T | undefined> => {
    const read =
      reads.get(path) ??
      client.request({ path, what: path }, signal).catch((error: { status?: number }) => {
        if (error.status !== 404) throw error;
      });
    reads.set(path, read);
    return read as Promise<T | undefined>;
  };
}
