// kubelet's part for a CSI volume, after pkg/volume/csi: it stages, publishes, retries, and walks unless it delegates.
import { driverName } from "./edges/api-server.ts";
import { swapped } from "./edges/disk.ts";
import { codes, encode, offersMountGroup, type Reply } from "./edges/driver.ts";
import { parentOf } from "./edges/kernel.ts";
import type { Host } from "./host.ts";
import { groupOf, type Pod } from "./pod.ts";

const kubeletDir = "/var/lib/kubelet";
export const stagingPath = `${kubeletDir}/plugins/kubernetes.io/csi/driver/volume/globalmount`;
export const directoryOf = ({ name }: Pod): string => `${kubeletDir}/pods/${name}`;
export const targetOf = (pod: Pod): string => `${directoryOf(pod)}/volumes/kubernetes.io~csi/pv/mount`;

const volumeData = JSON.stringify({ driverName, volumeHandle: "volume", specVolID: "pv" });

/** The calls for one pod, or for the unstage, which are made one after another. */
interface Operation {
  stopper: AbortController;
  /** Where the driver's socket led at the first call. */
  route: object;
  /** The call in flight. */
  answer?(reply: Reply): void;
}

export class Kubelet {
  readonly #node: Host;
  readonly #operations = new Map<Pod | "unstage", Operation>();
  /** Those that pause after a failure, and how long the last pause was. */
  readonly #paused = new Set<Pod | "unstage">();
  readonly #pauses = new Map<Pod | "unstage", number>();
  readonly #mayBeMounted = new Set<Pod>();
  /** Running pods that a restarted kubelet has still to publish again. */
  readonly #due = new Set<Pod>();
  #stage: "none" | "staging" | "uncertain" | "staged" = "none";

  constructor(node: Host) {
    this.#node = node;
  }

  get isBusy(): boolean {
    return this.#operations.size > 0;
  }

  get hasWork(): boolean {
    const { pods } = this.#node;
    return (
      this.#due.size > 0 ||
      pods.some(({ phase }) => phase === "leaving") ||
      (pods.length === 0 && this.#stage !== "none")
    );
  }

  get isUnstaged(): boolean {
    return this.#stage === "none";
  }

  retryNow(): void {
    this.#paused.clear();
  }

  restart(): void {
    for (const operation of this.#operations.values()) this.#end(operation, codes.cancelled);
    for (const pod of this.#node.pods) if (pod.phase === "running") this.#due.add(pod);
    if (this.#stage === "staged") this.#stage = "uncertain";
  }

  /** A publish in flight is given up, as it is at its deadline. */
  deleted(pod: Pod): void {
    this.#due.delete(pod);
    this.#paused.delete(pod);
    if (this.#operations.has(pod) && this.#stage !== "staging")
      this.#end(this.#operations.get(pod), codes.cancelled);
  }

  lost(route: object): void {
    for (const operation of this.#operations.values())
      if (operation.route === route) operation.answer?.({ code: codes.unavailable });
  }

  /** Begins each operation that is due. */
  reconcile(): void {
    const { pods, setting } = this.#node;
    if (this.#operations.has("unstage")) return;
    for (const pod of pods) {
      if (this.#operations.has(pod) || this.#paused.has(pod) || this.#stage === "staging") continue;
      const isTaken = setting.accessMode === "ReadWriteOncePod" && pod !== pods[0];
      if (pod.phase === "leaving") this.#begin(pod, (operation) => this.#unpublish(pod, operation));
      else if ((pod.phase === "waiting" && !isTaken) || this.#due.has(pod))
        this.#begin(pod, (operation) => this.#mount(pod, operation));
    }
    if (pods.length === 0 && this.#stage !== "none" && !this.#paused.has("unstage"))
      this.#begin("unstage", (operation) => this.#unstage(operation));
  }

  #end(operation: Operation, code: number): void {
    operation.answer?.({ code });
    operation.stopper.abort();
  }

  #begin(subject: Pod | "unstage", work: (operation: Operation) => Promise<boolean>): void {
    const operation = { stopper: new AbortController(), route: this.#node.route };
    this.#operations.set(subject, operation);
    void work(operation).then((isDone) => {
      this.#operations.delete(subject);
      if (!isDone && !operation.stopper.signal.aborted) {
        const pause = Math.min(2 * (this.#pauses.get(subject) ?? 250), 16_000);
        this.#pauses.set(subject, pause);
        this.#paused.add(subject);
        this.#node.clock.after(pause, "node's timer", () => this.#paused.delete(subject) && this.reconcile());
      }
      this.reconcile();
    });
  }

  /** Undefined after a failure. The lease on the socket keeps one operation from reaching both proxy and driver. */
  #call(operation: Operation, name: string, message: object): Promise<Buffer | undefined> {
    const { signal } = operation.stopper;
    if (signal.aborted || operation.route !== this.#node.route) return Promise.resolve(undefined);
    return new Promise((resolve) => {
      const answer = ({ code, response }: Reply): void => {
        if (operation.answer !== answer) return;
        operation.answer = undefined;
        if (name !== "NodeGetCapabilities")
          this.#node.tell(
            () => `  ${name} ${message.path?.split("/")[5] ?? ""}: ${code ? `fails with ${code}` : "OK"}`,
          );
        resolve(code === codes.ok ? response : undefined);
      };
      operation.answer = answer;
      this.#node.dial(`/csi.v1.Node/${name}`, encode(name, message), signal, answer);
    });
  }

  async #mount(pod: Pod, operation: Operation): Promise<boolean> {
    const node = this.#node;
    const { kernel, setting } = node;
    const stages = setting.stages && this.#stage !== "staged";
    const stageBefore = this.#stage;
    if (stages) this.#stage = "staging";
    if (pod.phase === "running") node.oracle.asksAgainFor(pod);
    const capabilities = await this.#call(operation, "NodeGetCapabilities", {});
    if (stages && !capabilities) this.#stage = stageBefore;
    if (!capabilities) return false;

    const delegates = offersMountGroup(capabilities);
    const group = delegates && pod.kind.fsGroup !== undefined ? `${pod.kind.fsGroup}` : undefined;
    const capability = { mount: { fsType: "xfs", group }, accessMode: { mode: 1 } };
    const request = { volumeId: "volume", staging: setting.stages ? stagingPath : "", capability };
    if (stages) {
      const hasDirectory = !kernel.files.has(stagingPath);
      if (hasDirectory) kernel.makeDirectory(stagingPath);
      const isStaged = hasDirectory && (await this.#call(operation, "NodeStageVolume", request));
      this.#stage = isStaged ? "staged" : "uncertain";
      if (!isStaged) return false;
      this.reconcile();
    }
    if (pod.phase === "leaving") return true;

    const path = targetOf(pod);
    kernel.makeDirectory(parentOf(path));
    kernel.files.set(`${parentOf(path)}/vol_data.json`, { text: volumeData, ino: kernel.newId() });
    this.#mayBeMounted.add(pod);
    node.oracle.exceptions.waitOf(pod).askedAt ??= node.clock.elapsed;
    node.oracle.exceptions.waitOf(pod).routes.add(operation.route);
    if (
      !(await this.#call(operation, "NodePublishVolume", { ...request, path, readonly: pod.kind.readOnly }))
    )
      return false;
    // No container can start with a file in place of its volume. Its owner replaces the pod, which is another try.
    if (!delegates && kernel.files.has(path)) return false;
    const hasWalked = !delegates && this.#walk(pod);
    if (hasWalked === "failed") return false;
    const how = { by: delegates ? "volready" : "kubelet", hasWalked } as const;
    if (this.#due.delete(pod)) node.republished(pod, how);
    else {
      kernel.makeDirectory(`${directoryOf(pod)}/containers`);
      node.start(pod, kernel.volumeAt(path), how);
    }
    return true;
  }

  /** On the real tree, through the pod's mount. It cannot get past a listing that fails. */
  #walk(pod: Pod): boolean | "failed" {
    const { kernel } = this.#node;
    const { entries, root } = kernel.volume;
    const mount = kernel.volumeAt(targetOf(pod));
    const group = groupOf(pod.kind);
    if (!mount || group === undefined) return false;
    const matches = kernel.seen(mount, root).gid === group && (root.mode & 0o2770) === 0o2770;
    if (matches && pod.kind.policy !== "Always") return false;
    if (entries.some(({ failingListings }) => failingListings === Number.POSITIVE_INFINITY)) return "failed";
    const gid = swapped(group, mount.mapping?.group);
    for (const entry of entries) {
      if (!entry.isImmutable)
        kernel.volume.change(entry, { gid, mode: entry.mode | (entry.isDirectory ? 0o2770 : 0o660) });
    }
    return true;
  }

  async #unpublish(pod: Pod, operation: Operation): Promise<boolean> {
    const request = { volumeId: "volume", path: targetOf(pod) };
    if (!(await (!this.#mayBeMounted.has(pod) || this.#call(operation, "NodeUnpublishVolume", request))))
      return false;
    if (this.#node.kernel.hasMountsBelow(directoryOf(pod))) return false;
    this.#node.kernel.remove(directoryOf(pod));
    this.#node.gone(pod);
    return true;
  }

  async #unstage(operation: Operation): Promise<boolean> {
    // It unstages no device that is mounted elsewhere.
    if ([...this.#node.kernel.mounts.keys()].some((path) => path !== stagingPath)) return false;
    this.#stage = "uncertain";
    if (!(await this.#call(operation, "NodeUnstageVolume", { volumeId: "volume", path: stagingPath })))
      return false;
    if (!this.#node.kernel.hasMountsBelow(parentOf(stagingPath)))
      this.#node.kernel.remove(parentOf(stagingPath));
    this.#stage = "none";
    return true;
  }
}
