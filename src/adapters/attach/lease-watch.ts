import { type Actor, leaseMs } from "./driver-socket.ts";
import type { AttachRecord, AttachRecords } from "./records.ts";

interface WatchListener {
  handedBack(endpoint: string): void;
  failed(endpoint: string, error: unknown): void;
}

/** Hands back each socket whose lease has run out, be the daemon dead or hung. */
export class LeaseWatch {
  /** How long a lease lasts without renewal. */
  leaseMs: number = leaseMs;
  readonly #records: AttachRecords;
  readonly #actor: Actor;
  readonly #listener: WatchListener;
  /** By endpoint: its lease, and when this process first saw that one. */
  #seen = new Map<string, { lease: string; since: number }>();

  constructor(records: AttachRecords, actor: Actor, listener: WatchListener) {
    this.#records = records;
    this.#actor = actor;
    this.#listener = listener;
  }

  /** Call it several times a second. Returns the leases of the endpoints that are still attached. */
  check(): Map<string, string> {
    const before = this.#seen;
    this.#seen = new Map();
    for (const record of this.#records.all()) {
      try {
        this.#checkOne(record, before.get(record.socket.endpoint));
      } catch (error) {
        this.#listener.failed(record.socket.endpoint, error);
      }
    }
    return new Map([...this.#seen].map(([endpoint, { lease }]) => [endpoint, lease]));
  }

  #checkOne(record: AttachRecord, before?: { lease: string; since: number }): void {
    const { socket } = record;
    const { lease, endpoint } = socket;
    if (lease !== undefined) {
      const since = before?.lease === lease ? before.since : performance.now();
      this.#seen.set(endpoint, { lease, since });
      if (performance.now() - since < this.leaseMs || !socket.handBack(this.#actor, lease)) return;
      this.#seen.delete(endpoint);
      this.#listener.handedBack(endpoint);
    }
    record.clear();
  }
}
