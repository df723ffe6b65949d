// The survey's reads from the API server. Unlike the daemon's, they keep whole objects and are made once.
import type { ApiClient } from "../../platform/kubernetes/client.ts";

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
