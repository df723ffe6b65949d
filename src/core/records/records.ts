// The node's volume records. Those of CSI volumes are stored, one file for each, so that a restarted daemon goes on
// where it was. No mount outlives a reboot, so neither does a record, and none is synced. The runtime lists NRI's
// pods again at each connection, so they are not stored at all.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import type { Logger } from "pino";
import type { PodIdentity } from "../../platform/kubernetes/cluster.ts";
import { Serial } from "../../platform/util/async.ts";
import { explanationOf } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { podMountOf } from "../../platform/util/paths.ts";
import { fileFor, filesIn, readJson, removeJson, writeJson } from "../../platform/util/state-files.ts";
import type { Observed, Pod } from "../prepare/model.ts";
import { factsOf, stranger, type VolumePod, type VolumeRecord } from "./record.ts";
import { readers, recordFormat, type StoredPod, type StoredRecord } from "./stored.ts";

const keyOf = ({ source, name }: Pick<VolumeRecord, "source" | "name">): string => `${source}\0${name}`;

export function addPod(volume: VolumeRecord, fields: StoredPod): VolumePod {
  const pod = { ...fields, volume, live: { calls: 0, failedViews: new Map() } };
  volume.pods.set(pod.id, pod);
  return pod;
}

export class Records {
  readonly #stateDir: string;
  readonly #log: Logger;
  readonly #bootId = readFileSync("/proc/sys/kernel/random/boot_id", "utf8").trim();
  readonly #volumes = new Map<string, VolumeRecord>();
  readonly #writes = new Serial();
  #loaded: Promise<void> | undefined;

  constructor(stateDir: string, log: Logger) {
    this.#stateDir = stateDir;
    this.#log = log;
  }

  /** Only the first call reads. A file that cannot be read is passed over, since the volume's mark still holds. */
  load(): Promise<void> {
    this.#loaded ??= this.#load();
    return this.#loaded;
  }

  /** An empty record if there was none. It goes again at the first `save` that finds it empty. */
  of(source: string, name: string): VolumeRecord {
    const key = keyOf({ source, name });
    const volume = this.#volumes.get(key) ?? { source, name, pods: new Map(), stageTurns: new Serial() };
    this.#volumes.set(key, volume);
    return volume;
  }

  from(source: string): VolumeRecord[] {
    return [...this.#volumes.values()].filter((volume) => volume.source === source);
  }

  pods(): VolumePod[] {
    return [...this.#volumes.values()].flatMap(({ pods }) => [...pods.values()]);
  }

  /** The pods that have their volume at `path`, as far as their names are known. */
  podsAt(path: string): PodIdentity[] {
    return this.pods().flatMap(
      ({ state, plan }) => (state.is !== "waiting" && plan.request.path === path && plan.pod) || [],
    );
  }

  /**
   * The pods that have a tree, apart from those that are `served`. One tree can be reached through several
   * volumes, and the mount table also shows pods that no record knows.
   */
  othersAt(root: string, { podMounts, unmappedPodMounts = [] }: Observed, served: VolumePod[]): Pod[] {
    const unknown = new Set(podMounts);
    const others = this.pods().filter((pod) => {
      const isMounted = unknown.delete(podMountOf(pod.id) ?? "");
      const hasIt =
        pod.state.is !== "waiting" && (pod.live.root === root || pod.volume === served[0]?.volume);
      return (isMounted || hasIt) && !served.includes(pod);
    });
    const at = (podMount = "", facts: Pod): Pod => ({
      ...facts,
      isUnmapped: unmappedPodMounts.includes(podMount),
    });
    return [
      ...others.map((pod) => at(podMountOf(pod.id), factsOf(pod))),
      ...Array.from(unknown, (podMount) => at(podMount, stranger)),
    ];
  }

  /** A full state directory must not keep a pod from starting, so this never rejects. */
  save(volume: VolumeRecord): Promise<void> {
    return this.saveOrFail(volume).catch((error: unknown) => {
      const about = { volume: escapeName(volume.name), cause: explanationOf(error) };
      this.#log.warn(about, "cannot record a mount, so a restart will forget it");
    });
  }

  /** For a step that must not be taken unless a restarted daemon would know of it. */
  async saveOrFail(volume: VolumeRecord): Promise<void> {
    this.dropIfUnused(volume);
    if (volume.source !== "nri") await this.#writes.run(() => this.#write(keyOf(volume)));
  }

  dropIfUnused(volume: VolumeRecord): void {
    const isUnused = !volume.stage && volume.pods.size === 0 && !volume.stageTurns.busy;
    if (isUnused && this.#volumes.get(keyOf(volume)) === volume) this.#volumes.delete(keyOf(volume));
  }

  /** Writes the record as it is when the write's turn comes. */
  async #write(key: string): Promise<void> {
    const file = fileFor(join(this.#stateDir, recordFormat.directory), key);
    const { source, name, stage, pods: all } = this.#volumes.get(key) ?? {};
    const pods = [...(all?.values() ?? [])].flatMap(({ volume: _, live: __, ...pod }) =>
      pod.state.is === "waiting" ? [] : pod,
    );
    if (!stage && pods.length === 0) return removeJson(file);

    const stored = { version: recordFormat.version, bootId: this.#bootId, source, name, stage, pods };
    const replace = (): Promise<void> =>
      writeJson(file, stored).catch(async (error: unknown) => {
        // The older record would tell a restarted daemon that a running pod is still waiting.
        await removeJson(file).catch(() => {});
        throw error;
      });
    // On a full disk, the room that the older record took is enough for the second try.
    await replace().catch(replace);
  }

  async #load(): Promise<void> {
    for (const [directory, read] of Object.entries(readers)) {
      for (const file of await filesIn(join(this.#stateDir, directory)).catch(() => [])) {
        await this.#loadFile(directory, file, read).catch(() => {});
      }
    }
  }

  async #loadFile(directory: string, file: string, read: (typeof readers)[string]): Promise<void> {
    const json = await readJson(file);
    const stored: StoredRecord | undefined = read(json as never);
    if (!stored) return;
    if (json.bootId === this.#bootId) {
      const volume = this.of(stored.source, stored.name);
      volume.stage ??= stored.stage;
      for (const pod of stored.pods) addPod(volume, pod);
      if (directory === recordFormat.directory) return;
      await this.saveOrFail(volume);
    }
    await removeJson(file);
  }
}
