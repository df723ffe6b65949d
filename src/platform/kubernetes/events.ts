// Events on pods. They are a courtesy: none is waited for or sent twice, and a flood is dropped.
import { randomBytes } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import type { Logger } from "pino";
import { Serial } from "../util/async.ts";
import { messageOf } from "../util/errors.ts";
import { escapeName, quote } from "../util/escape.ts";
import { type ApiClient, apiPath, requestLimitMs } from "./client.ts";
import type { NodeName } from "./node-name.ts";

const windowMs = 5 * 60_000;
/** Within one window. A pod's warnings are counted apart, so that good news cannot crowd them out. */
const limits = { perPodAndType: 25, perNode: 1000 };
const pauseMs = 20;
const maxWaiting = 256;
const maxMessageLength = 1024;

export interface PodIdentity {
  namespace: string;
  name: string;
  uid: string;
  /** The claim by which the pod uses the volume, where that is known. */
  claim?: string;
}

/** What `volready why` reads from an event, so that it parses no sentence. Each is the annotation `volready/KEY`. */
export type EventFacts = Partial<
  Record<"claim" | "strategy" | "waited-seconds" | "cause" | "advice", string>
>;

type EventType = "Normal" | "Warning";

export class EventPoster {
  readonly #client: ApiClient;
  readonly #nodeName: NodeName;
  readonly #log: Pick<Logger, "warn">;
  readonly #queue = new Serial();
  #waiting = 0;
  #window = newWindow();

  constructor(client: ApiClient, nodeName: NodeName, log: Pick<Logger, "warn">) {
    this.#client = client;
    this.#nodeName = nodeName;
    this.#log = log;
  }

  /** Never throws or waits. */
  post(pod: PodIdentity, type: EventType, reason: string, fullMessage: string, facts?: EventFacts): void {
    // Every event names the claim, since a pod may have several.
    const claim = pod.claim && `claim ${escapeName(pod.claim)}`;
    const subject = claim && !fullMessage.includes(claim) ? `For ${claim}, ` : "";
    const message = (subject + fullMessage).slice(0, maxMessageLength);
    if (!this.#admit(`${pod.uid} ${type}`, `${pod.claim} ${reason} ${message}`)) return;
    const time = new Date().toISOString().replace(/\.\d+/, "");
    const event = { type, reason, message, firstTimestamp: time, lastTimestamp: time, count: 1 };
    this.#waiting++;
    void this.#queue.run(async () => {
      await this.#send(pod, event, { claim: pod.claim, ...facts }).catch((error) =>
        this.#complain(messageOf(error)),
      );
      this.#waiting--;
      await sleep(pauseMs, undefined, { ref: false });
    });
  }

  #admit(subject: string, content: string): boolean {
    if (performance.now() > this.#window.endsAt) this.#window = newWindow();
    const { said } = this.#window;
    const earlier = said.get(subject) ?? new Set();
    if (earlier.has(content) || earlier.size >= limits.perPodAndType) return false;
    if (this.#window.count >= limits.perNode || this.#waiting >= maxWaiting) {
      this.#complain("there are too many");
      return false;
    }
    said.set(subject, earlier.add(content));
    this.#window.count++;
    return true;
  }

  async #send({ namespace, name, uid }: PodIdentity, event: object, facts: EventFacts): Promise<void> {
    const signal = AbortSignal.timeout(requestLimitMs);
    const host = await this.#nodeName(signal);
    const prefix = name.slice(0, 236).replace(/[.-]+$/, "");
    const annotations = Object.fromEntries(
      Object.entries(facts).map(([key, text]) => [`volready/${key}`, text]),
    );
    const body = {
      apiVersion: "v1",
      kind: "Event",
      metadata: { namespace, name: `${prefix}.${randomBytes(8).toString("hex")}`, annotations },
      involvedObject: { apiVersion: "v1", kind: "Pod", namespace, name, uid },
      source: { component: "volready", host },
      reportingComponent: "volready",
      reportingInstance: host,
      ...event,
    };
    const path = apiPath`/api/v1/namespaces/${namespace}/events`;
    await this.#client.request({ path, what: `an event on pod ${quote(name)}`, body }, signal);
  }

  #complain(cause: string): void {
    if (!this.#window.complained) this.#log.warn({ cause }, "events on pods are being lost");
    this.#window.complained = true;
  }
}

const newWindow = () => ({
  endsAt: performance.now() + windowMs,
  said: new Map<string, Set<string>>(),
  count: 0,
  complained: false,
});
