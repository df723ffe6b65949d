// What the proxy remembers of each target that a driver has mounted, so that a restarted daemon goes on where it
// was: one file for each in `published/` of the state directory. No mount outlives a reboot, so neither does a
// record, and none is synced.
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { mkdir, readdir, readFile, rename, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { Logger } from "pino";
import { Serial } from "../../util/async.ts";
import { explanationOf } from "../../util/errors.ts";
import { escapeName } from "../../util/escape.ts";
import type { PublishPlan } from "../plan.ts";

const version = 1;

/**
 * `held`: kubelet has not heard OK yet. `remounting`: the same, and the target may be a bare directory.
 * `sweeping`: the pod runs, and its walk has not ended.
 */
export type TargetState = "held" | "remounting" | "sweeping" | "published";

export interface TargetRecord {
  target: string;
  volumeId: string;
  /** As kubelet sent it. */
  mountGroup: string;
  state: TargetState;
  plan: PublishPlan;
  mapped?: boolean;
  /** The driver's last answer to NodeGetCapabilities, in base64. */
  capabilities?: string;
}

interface Stored extends TargetRecord {
  version: number;
  bootId: string;
  proxy: string;
}

export const isHeld = (record: TargetRecord | undefined): boolean =>
  record?.state === "held" || record?.state === "remounting";

export class TargetRecords {
  readonly #directory: string;
  readonly #proxy: string;
  readonly #log: Logger;
  readonly #bootId = readFileSync("/proc/sys/kernel/random/boot_id", "utf8").trim();
  readonly #records = new Map<string, TargetRecord>();
  readonly #byVolume = new Map<string, Set<string>>();
  readonly #writes = new Serial();

  constructor(stateDir: string, proxy: string, log: Logger) {
    this.#directory = join(stateDir, "published");
    this.#proxy = proxy;
    this.#log = log;
  }

  /** A record that is damaged or of a later version is passed over: the mark on the volume still owes its sweep. */
  async load(): Promise<void> {
    for (const name of await readdir(this.#directory).catch(() => [])) {
      const file = join(this.#directory, name);
      const stored: Stored | undefined = await readFile(file, "utf8")
        .then(JSON.parse)
        .catch(() => undefined);
      if (stored?.version !== version) continue;
      if (stored.bootId !== this.#bootId) await rm(file, { force: true }).catch(() => {});
      else if (
        stored.proxy === this.#proxy &&
        file === this.#fileOf(`${stored.target}`) &&
        stored.plan?.request
      )
        this.#index(stored);
    }
  }

  get(target: string): TargetRecord | undefined {
    return this.#records.get(target);
  }

  all(): TargetRecord[] {
    return [...this.#records.values()];
  }

  ofVolume(volumeId: string): TargetRecord[] {
    return [...(this.#byVolume.get(volumeId) ?? [])].flatMap((target) => this.#records.get(target) ?? []);
  }

  /** Takes effect in memory at once. Like `update` and `remove`, it never rejects. */
  put(record: TargetRecord): Promise<void> {
    return this.#orWarn(record.target, this.#write(record));
  }

  /** Does nothing for a target that was unpublished meanwhile. */
  async update(target: string, changes: Partial<TargetRecord>): Promise<void> {
    const record = this.#records.get(target);
    if (record) await this.put({ ...record, ...changes });
  }

  /** Rejects if it cannot be written: a crash could then leave a bare directory that nobody knows of. */
  async noteRemount(target: string): Promise<void> {
    const record = this.#records.get(target);
    if (record) await this.#write({ ...record, state: "remounting", mapped: true });
  }

  remove(target: string): Promise<void> {
    this.#unindex(target);
    return this.#orWarn(
      target,
      this.#writes.run(() => rm(this.#fileOf(target), { force: true })),
    );
  }

  #write(record: TargetRecord): Promise<void> {
    this.#index(record);
    const stored: Stored = { ...record, version, bootId: this.#bootId, proxy: this.#proxy };
    const file = this.#fileOf(record.target);
    return this.#writes.run(async () => {
      await mkdir(this.#directory, { recursive: true, mode: 0o700 });
      await writeFile(`${file}.new`, `${JSON.stringify(stored)}\n`, { mode: 0o600 });
      await rename(`${file}.new`, file);
    });
  }

  /** A full state directory must not keep a pod from starting or ending. */
  #orWarn(target: string, write: Promise<void>): Promise<void> {
    return write.catch((error: unknown) => {
      const about = { path: escapeName(target), cause: explanationOf(error) };
      this.#log.warn(about, "cannot record a published target, so a restart will forget it");
    });
  }

  #fileOf(target: string): string {
    return join(this.#directory, `${createHash("sha256").update(target).digest("hex")}.json`);
  }

  #index(record: TargetRecord): void {
    const { target, volumeId } = record;
    this.#unindex(target);
    this.#records.set(target, record);
    this.#byVolume.set(volumeId, (this.#byVolume.get(volumeId) ?? new Set<string>()).add(target));
  }

  #unindex(target: string): void {
    const volumeId = this.#records.get(target)?.volumeId ?? "";
    this.#records.delete(target);
    this.#byVolume.get(volumeId)?.delete(target);
    if (this.#byVolume.get(volumeId)?.size === 0) this.#byVolume.delete(volumeId);
  }
}
