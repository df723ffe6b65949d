// The API server: this node's pods, one claim and its PersistentVolume.
import type { PodKind, Setting } from "../history.ts";
import type { Clock } from "./clock.ts";
import { hostPath } from "./kernel.ts";

export const driverName = "disk.csi.example.com";
export const capacityBytes = 1 << 30;

type Watcher = (event: object) => void;

function objectOf(
  name: string,
  kind: PodKind,
  version: number,
  createdAt: number,
  startedAt?: number,
  isDeleted = false,
) {
  const time = (milliseconds: number) => new Date(milliseconds).toISOString();
  const state = startedAt === undefined || isDeleted ? {} : { running: { startedAt: time(startedAt) } };
  const lastState =
    startedAt !== undefined && isDeleted ? { terminated: { startedAt: time(startedAt) } } : undefined;
  return {
    metadata: {
      uid: name,
      name,
      namespace: "test",
      resourceVersion: `${version}`,
      deletionTimestamp: isDeleted ? time(createdAt) : undefined,
    },
    spec: {
      hostUsers: kind.inUserNamespace ? false : undefined,
      securityContext: {
        runAsUser: kind.namesUser ? kind.user : undefined,
        fsGroup: kind.fsGroup,
        fsGroupChangePolicy: kind.policy,
        supplementalGroups: kind.fsGroup === undefined ? [kind.otherGroup] : undefined,
        seLinuxOptions: kind.level && { level: kind.level },
      },
      volumes: [{ name: "data", persistentVolumeClaim: { claimName: "claim", readOnly: kind.readOnly } }],
      containers: [
        { name: "app", volumeMounts: [{ name: "data", mountPath: "/data", readOnly: kind.readOnly }] },
      ],
    },
    status: {
      phase: startedAt === undefined ? "Pending" : "Running",
      startTime: time(createdAt),
      containerStatuses: [{ name: "app", state, lastState }],
    },
  };
}

export class ApiServer {
  /** A stale watch stays open and says nothing. */
  health: "well" | "stale watch" | "slow" | "down" = "well";
  readonly #clock: Clock;
  readonly #setting: Setting;
  readonly #pods = new Map<string, { object: object; createdAt: number }>();
  /** An event's resource version is its place here, from 1. */
  readonly #events: object[] = [];
  /** Each with the number of events that it has been sent. */
  readonly #watchers = new Map<Watcher, number>();

  constructor(clock: Clock, setting: Setting) {
    this.#clock = clock;
    this.#setting = setting;
  }

  put(name: string, kind: PodKind, startedAt?: number, isDeleted?: boolean): void {
    const known = this.#pods.get(name);
    const createdAt = known?.createdAt ?? this.#clock.now;
    const object = objectOf(name, kind, this.#events.length + 1, createdAt, startedAt, isDeleted);
    kind.edit?.(object);
    this.#pods.set(name, { object, createdAt });
    this.#events.push({ type: known ? "MODIFIED" : "ADDED", object });
    this.notify();
  }

  remove(name: string): void {
    const { object } = this.#pods.get(name);
    const metadata = { ...object.metadata, resourceVersion: `${this.#events.length + 1}` };
    this.#pods.delete(name);
    this.#events.push({ type: "DELETED", object: { ...object, metadata } });
    this.notify();
  }

  /** In milliseconds. */
  delayOf(_path: string): number {
    return this.health === "slow" ? 1000 : 5;
  }

  /** Undefined stands for 404. */
  get(path: string, _body?: object): object | undefined {
    if (path.startsWith("/api/v1/pods?")) {
      const items = path.includes("metadata.name")
        ? []
        : Array.from(this.#pods.values(), ({ object }) => object);
      return { items, metadata: { resourceVersion: `${this.#events.length}` } };
    }
    if (path.endsWith("/events")) return {};
    if (path.endsWith("/persistentvolumeclaims/claim"))
      return { spec: { volumeName: "pv", storageClassName: "class" } };
    if (!path.endsWith("/persistentvolumes/pv"))
      return this.#pods.get(path.slice(path.lastIndexOf("/") + 1))?.object;
    const source =
      this.#setting.source === "nri"
        ? { hostPath: { path: hostPath } }
        : { csi: { driver: driverName, volumeHandle: "volume" } };
    const claimRef = { namespace: "test", name: "claim" };
    const capacity = { storage: `${capacityBytes}` };
    return {
      spec: {
        ...source,
        claimRef,
        capacity,
        storageClassName: "class",
        accessModes: [this.#setting.accessMode],
      },
    };
  }

  /** Returns the function that ends the watch. */
  watch(version: number, watcher: Watcher): () => void {
    this.#watchers.set(watcher, version);
    this.notify();
    return () => this.#watchers.delete(watcher);
  }

  /** Sends each watcher what it has not heard yet, after a moment. */
  notify(): void {
    if (this.#watchers.size === 0) return;
    this.#clock.after(10 * this.#clock.random(), "daemon's call", () => {
      for (const [watcher, sent] of this.health === "well" ? this.#watchers : []) {
        this.#watchers.set(watcher, this.#events.length);
        for (const event of this.#events.slice(sent)) watcher(event);
      }
    });
  }

  forgetDaemon(): void {
    this.#watchers.clear();
  }
}
