// Serves the volumes that have no CSI driver, as a plugin of containerd or CRI-O. It keeps no file of its own:
// at each connection the runtime lists its pods again.
import type { Counter } from "prom-client";
import { repeat } from "../../platform/util/async.ts";
import { type Handlers, type KnownPod, RuntimeConnection } from "./connection.ts";
import type { PluginContext } from "./context.ts";
import type { Container, Sandbox } from "./messages.ts";
import type { VolumePlan } from "./plan.ts";
import { type ApiHealth, outcomes, ServedPod } from "./pod.ts";

const catchUpSeconds = 30;

export class Plugin implements Handlers {
  readonly #context: PluginContext;
  readonly #api: ApiHealth = { isSilent: false };
  /** Both by the pod's UID. */
  readonly #pods = new Map<string, ServedPod>();
  readonly #ending = new Map<string, Promise<void>>();
  readonly #containers: Counter;
  readonly #connection: RuntimeConnection;
  readonly #stopCatchingUp: () => void;

  constructor(context: PluginContext) {
    const { log, registry } = context.services;
    this.#context = context;
    this.#connection = new RuntimeConnection(context.config.socket, this, log);
    this.#stopCatchingUp = repeat(catchUpSeconds, () => this.#catchUp(), this.#logError);
    this.#containers = registry.counter(
      "volready_nri_containers_total",
      "Answers to the runtime's calls to create a container.",
      { outcome: outcomes },
    );
    registry.gauge("volready_nri_connected", "1 while the daemon is a plugin of the container runtime.", () =>
      Number(this.isConnected),
    );
  }

  get isConnected(): boolean {
    return this.#connection.isConnected;
  }

  /** The runtime then starts containers without waiting. Walks are stopped with the daemon's other jobs. */
  stop(): void {
    this.#connection.close();
    this.#stopCatchingUp();
  }

  synchronize(listed: KnownPod[]): void {
    const ids = new Set(listed.map(({ sandbox }) => sandbox.id));
    for (const { sandbox } of this.#pods.values()) if (!ids.has(sandbox.id)) this.podEnds(sandbox);
    // The runtime also lists finished pods. One that has yet to start is taken on at its first container.
    for (const { sandbox, live } of listed) if (live.length > 0) this.#podOf(sandbox)?.takeUp(live);
    void this.#catchUp();
  }

  podStarts(sandbox: Sandbox): void {
    void this.#podOf(sandbox)?.lookUp();
  }

  podEnds({ id, uid }: Pick<Sandbox, "id" | "uid">): void {
    const pod = this.#pods.get(uid);
    // The runtime removes an old sandbox long after the pod has got a new one.
    if (pod?.sandbox.id !== id) return;
    this.#pods.delete(uid);
    const ending: Promise<void> = pod
      .end()
      .catch(this.#logError)
      .finally(() => this.#ending.get(uid) === ending && this.#ending.delete(uid));
    this.#ending.set(uid, ending);
  }

  async admit(sandbox: Sandbox, container: Container, waitMs: number): Promise<string | undefined> {
    const verdict = await this.#podOf(sandbox)?.admit(container, waitMs);
    this.#containers.inc({ outcome: verdict?.outcome ?? "not-served" });
    return verdict?.outcome === "held" ? verdict.reason : undefined;
  }

  #podOf(sandbox: Sandbox): ServedPod | undefined {
    if (!sandbox.isFromApiServer) return undefined;
    const known = this.#pods.get(sandbox.uid);
    if (known?.sandbox.id === sandbox.id) return known;
    if (known) this.podEnds(known.sandbox);
    const pod = new ServedPod(
      this.#context,
      this.#api,
      sandbox,
      this.#meetRunningPods,
      this.#ending.get(sandbox.uid),
    );
    this.#pods.set(sandbox.uid, pod);
    return pod;
  }

  /** One pod at a time, so that a pod that is starting does not queue behind all that already run. */
  async #catchUp(): Promise<void> {
    for (const pod of [...this.#pods.values()]) await pod.catchUp();
  }

  /** Puts the pods that started unseen on a volume's record, so that no walk is planned as if they did not run. */
  readonly #meetRunningPods = async (plan: VolumePlan): Promise<void> => {
    const unseen = [...this.#pods.values()].filter((pod) => pod.mayRunUnseenOn(plan));
    await Promise.all(unseen.map((pod) => pod.catchUp()));
  };

  readonly #logError = (error: unknown): void =>
    this.#context.services.log.error({ err: error }, "cannot let go of a pod's volumes");
}
