// The pods of one survey, from their creation to their removal.
import { randomBytes } from "node:crypto";
import type { V1Pod } from "@kubernetes/client-node";
import { type ApiClient, apiPath, requestLimitMs } from "../../../platform/kubernetes/client.ts";
import { listAll, withTimeLimit } from "../../../platform/kubernetes/one-off.ts";
import { Condition, repeat } from "../../../platform/util/async.ts";
import { messageOf } from "../../../platform/util/errors.ts";
import { failureOf, type PodOptions, runLabel, surveyPod } from "./pod.ts";
import { checkedReport, type NodeReport } from "./report.ts";

const pollSeconds = 1;
/** A kubelet takes on a new pod within seconds, so a silent one gets only this share of the time limit. */
const shareForSilence = 0.2;

export class SurveyRun {
  /** Why a pod could not be removed, for each one that is left. */
  readonly leftBehind: string[] = [];
  readonly #id = randomBytes(4).toString("hex");
  readonly #client: ApiClient;
  readonly #options: PodOptions;
  readonly #podsPath: string;
  readonly #listed = new Condition();
  readonly #closing = new AbortController();
  readonly #stopPolling: () => void;
  #pods = new Map<string | undefined, V1Pod>();
  #pollError: unknown;
  #created = 0;

  constructor(client: ApiClient, namespace: string, options: PodOptions) {
    this.#client = client;
    this.#options = options;
    this.#podsPath = apiPath`/api/v1/namespaces/${namespace}/pods`;
    // One list serves all nodes, so the load on the API server does not grow with the number that are slow.
    this.#stopPolling = repeat(
      pollSeconds,
      () => this.#poll(),
      (error) => {
        this.#pollError = error;
      },
    );
  }

  /** The label selector of this run's pods. */
  get selector(): string {
    return `${runLabel}=${this.#id}`;
  }

  /** Throws if the API server would refuse the pods. It creates nothing. */
  async checkAdmission(signal: AbortSignal): Promise<void> {
    await this.#create({ name: `volready-survey-${this.#id}`, hostPaths: [] }, "?dryRun=All", signal);
  }

  /** Runs a pod on the node, and has removed it by the time that this settles. */
  async report(node: string, hostPaths: string[], signal: AbortSignal): Promise<NodeReport> {
    signal.throwIfAborted();
    const name = `volready-survey-${this.#id}-${this.#created++}`;
    try {
      // Not cut short by `signal`: the pod might then be created after its removal.
      await this.#create({ name, node, hostPaths }, "", AbortSignal.timeout(this.#requestMs));
      await this.#untilSucceeded(name, signal);
      const log = { path: `${this.#podsPath}/${name}/log`, what: "its pod's log", explain: true };
      return checkedReport(await this.#client.request(log, signal));
    } finally {
      await this.#remove(name);
    }
  }

  close(): void {
    this.#stopPolling();
    this.#closing.abort();
  }

  /** On a large cluster a request waits behind those of the other nodes. */
  get #requestMs(): number {
    return requestLimitMs + this.#created * 100;
  }

  #create(pod: { name: string; node?: string; hostPaths: string[] }, query: string, signal: AbortSignal) {
    const body = surveyPod({ ...pod, run: this.#id }, this.#options);
    return this.#client.request(
      { path: this.#podsPath + query, what: "a new pod", body, explain: true },
      signal,
    );
  }

  async #poll(): Promise<void> {
    const signal = withTimeLimit(this.#closing.signal, this.#requestMs);
    const pods = await listAll<V1Pod>(this.#client, this.#podsPath, { labelSelector: this.selector }, signal);
    this.#pods = new Map(pods.map((pod) => [pod.metadata?.name, pod]));
    this.#pollError = undefined;
    this.#listed.notify();
  }

  async #untilSucceeded(name: string, signal: AbortSignal): Promise<void> {
    const silenceSeconds = Math.ceil(this.#options.timeoutSeconds * shareForSilence);
    const silenceEnds = performance.now() + silenceSeconds * 1000;
    for (let wasSeen = false; ; await this.#listed.wait(pollSeconds * 1000, signal)) {
      const pod = this.#pods.get(name);
      if (pod?.status?.phase === "Succeeded") return;
      const failure = pod && failureOf(pod);
      if (failure) throw new Error(failure);
      if (wasSeen && !pod) throw new Error("its pod was deleted before it had finished");
      wasSeen = pod !== undefined;
      signal.throwIfAborted();
      if (!pod?.status?.startTime && performance.now() > silenceEnds) {
        throw this.#pollError ?? new Error(`its kubelet did not take up the pod in ${silenceSeconds} s`);
      }
    }
  }

  /** With no grace period, since the pod of a node that does not answer would stay Terminating for good. */
  async #remove(name: string): Promise<void> {
    const request = {
      path: `${this.#podsPath}/${name}?gracePeriodSeconds=0`,
      what: `the removal of pod ${name}`,
      method: "DELETE" as const,
    };
    await this.#client.request(request, AbortSignal.timeout(this.#requestMs)).catch((error) => {
      if (error.status !== 404) this.leftBehind.push(messageOf(error));
    });
  }
}
