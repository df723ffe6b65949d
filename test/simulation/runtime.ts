// The container runtime's part for a hostPath claim: it tells its NRI plugin of each pod, and asks before a container.
import { hostPath } from "./edges/kernel.ts";
import type { Host } from "./host.ts";
import type { Pod } from "./pod.ts";

export const sandboxOf = ({ name }: Pod, id = `${name}-sandbox`) => ({
  id,
  name,
  uid: name,
  namespace: "test",
  annotations: [],
  isFromApiServer: true,
});

export const containerOf = (pod: Pod) => ({
  sandboxId: sandboxOf(pod).id,
  name: "app",
  hasStopped: false,
  sources: [hostPath],
  // Older runtimes do not tell the user.
  user: pod.kind.namesUser ? { uid: pod.kind.user, groups: [pod.kind.user] } : undefined,
});

/** It has the same duties as `Kubelet`, so that a node has one or the other. */
export class Runtime {
  readonly hasWork = false;
  readonly isUnstaged = true;
  readonly #node: Host;
  readonly #sandboxes = new Set<Pod>();
  readonly #paused = new Set<Pod>();
  /** The runtime asks its plugins about one container at a time. */
  #creating: { pod: Pod; answer(reason: string | undefined, by: "volready" | "nobody"): void } | undefined;

  constructor(node: Host) {
    this.#node = node;
  }

  get isBusy(): boolean {
    return this.#creating !== undefined;
  }

  retryNow(): void {
    this.#paused.clear();
  }

  /** The plugin has connected, or has done so again. */
  restart(): void {
    const known = Array.from(this.#sandboxes, (pod) => ({
      sandbox: sandboxOf(pod),
      live: pod.phase === "running" ? [containerOf(pod)] : [],
    }));
    if (this.#creating || !this.#node.plugin) return;
    for (const pod of this.#sandboxes) if (pod.phase === "running") this.#node.oracle.asksAgainFor(pod);
    this.#node.plugin.synchronize(known);
  }

  deleted(): void {}

  /** The runtime goes on without a plugin that it has lost. */
  lost(): void {
    this.#creating?.answer(undefined, "nobody");
  }

  reconcile(): void {
    const node = this.#node;
    for (const pod of this.#creating ? [] : [...node.pods]) {
      if (pod.phase === "leaving") {
        if (this.#sandboxes.delete(pod)) node.plugin?.podEnds(sandboxOf(pod));
        node.gone(pod);
      } else if (!this.#sandboxes.has(pod)) {
        this.#sandboxes.add(pod);
        node.plugin?.podStarts(sandboxOf(pod));
        this.#pause(pod, 50 * node.clock.random(), "node's call");
      } else if (pod.phase === "waiting" && !this.#paused.has(pod) && !this.#creating) this.#create(pod);
    }
  }

  #pause(pod: Pod, milliseconds: number, kind: "node's call" | "node's timer"): void {
    this.#paused.add(pod);
    this.#node.clock.after(milliseconds, kind, () => this.#paused.delete(pod) && this.reconcile());
  }

  #create(pod: Pod): void {
    const node = this.#node;
    const answer = (reason: string | undefined, by: "volready" | "nobody"): void => {
      if (this.#creating?.answer !== answer) return;
      this.#creating = undefined;
      if (reason !== undefined) this.#pause(pod, 12_000, "node's timer");
      else if (pod.phase === "waiting") node.start(pod, node.kernel.volumeAt(hostPath), { by });
      node.clock.after(1, "node's call", () => this.reconcile());
    };
    this.#creating = { pod, answer };
    if (!node.plugin) answer(undefined, "nobody");
    else
      void node.plugin
        .admit(sandboxOf(pod), containerOf(pod), 1000)
        .then((reason) => answer(reason, "volready"));
  }
}
