// What the proxy remembers of each mount, so that a restarted daemon goes on where it was: one file for each in
// `published/` or `staged/` of the state directory. No mount outlives a reboot, so neither does a record, and none
// is synced.
import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { mkdir, readdir, readFile, rename, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import type { Logger } from "pino";
import type { PodStart, View } from "../../../core/prepare/model.ts";
import { proxyName } from "../../../platform/config/csi.ts";
import { Serial } from "../../../platform/util/async.ts";
import { explanationOf } from "../../../platform/util/errors.ts";
import { escapeName } from "../../../platform/util/escape.ts";
import type { ProxyContext } from "../context.ts";
import type { PublishPlan } from "../plan.ts";

export interface TargetRecord {
  target: string;
  volumeId: string;
  /** As kubelet sent it. */
  mountGroup: string;
  /**
   * `publishing`: the driver has been asked. `held`: it has mounted, and kubelet has not heard OK yet. `remounting`:
   * the same, but the target may be a bare directory. `sweeping`: the pod runs, and its walk has not ended.
   */
  state: "publishing" | "held" | "remounting" | "sweeping" | "published";
  plan: PublishPlan;
  /** When the pod was allowed to start, in milliseconds since 1970, or 0 if that is not known. */
  since?: number;
  /** What the target shows, whether it has inherited that from the stage or not. */
  view?: View;
  hasOwnView?: boolean;
  /** The driver's last answer to NodeGetCapabilities, in base64. */
  capabilities?: string;
}

export interface StageRecord {
  /** The staging path. */
  target: string;
  /** `remounting`: the stage may be a bare directory, or gone. */
  state: "remounting" | "staged";
  view: View;
}

export const isHeld = (record: TargetRecord | undefined): boolean =>
  record?.state === "held" || record?.state === "remounting";

interface Format<T> {
  directory: string;
  version: number;
  /** Undefined for a record that is damaged, or of a later version. */
  read(stored: T, version: number): T | undefined;
}

/** Version 1 kept the fast starts beside the request, and had no times, users or views. */
function fromVersion1(stored: TargetRecord & { mapped?: boolean }): TargetRecord {
  const { mapped, ...record } = stored;
  const { request, pod, ...start } = stored.plan as PublishPlan & PodStart;
  return {
    ...record,
    plan: { request, pod, start },
    since: isHeld(stored) ? undefined : 0,
    hasOwnView: mapped,
  };
}

export const targetFormat: Format<TargetRecord> = {
  directory: "published",
  version: 2,
  read: (stored, version) =>
    !stored.plan?.request
      ? undefined
      : version === 1
        ? fromVersion1(stored)
        : version === 2
          ? stored
          : undefined,
};

export const stageFormat: Format<StageRecord> = {
  directory: "staged",
  version: 1,
  read: (stored, version) => (version === 1 && stored.view ? stored : undefined),
};

export class Records<T extends { target: string }> {
  readonly #format: Format<T>;
  readonly #directory: string;
  readonly #proxy: string;
  readonly #log: Logger;
  readonly #bootId = readFileSync("/proc/sys/kernel/random/boot_id", "utf8").trim();
  readonly #records = new Map<string, T>();
  readonly #writes = new Serial();

  constructor(format: Format<T>, { config, services }: ProxyContext) {
    this.#format = format;
    this.#directory = join(services.config.stateDir, format.directory);
    this.#proxy = proxyName(config);
    this.#log = services.log;
  }

  /** A record that cannot be read is passed over: the mark on the volume still owes its sweep. */
  async load(): Promise<void> {
    for (const name of await readdir(this.#directory).catch(() => [])) {
      const file = join(this.#directory, name);
      const stored = await readFile(file, "utf8")
        .then(JSON.parse)
        .catch(() => undefined);
      const record = stored && this.#format.read(stored, stored.version);
      if (!record) continue;
      if (stored.bootId !== this.#bootId) await rm(file, { force: true }).catch(() => {});
      else if (stored.proxy === this.#proxy && file === this.#fileOf(`${record.target}`))
        this.#records.set(record.target, record);
    }
  }

  get(target: string): T | undefined {
    return this.#records.get(target);
  }

  all(): T[] {
    return [...this.#records.values()];
  }

  /** Takes effect in memory at once. A full state directory must not keep a pod from starting, so it never rejects. */
  put(record: T): Promise<void> {
    return this.#orWarn(record.target, this.putOrFail(record));
  }

  /** For a step that must not be taken unless a restarted daemon would know of it. */
  putOrFail(record: T): Promise<void> {
    this.#records.set(record.target, record);
    const stored = { ...record, version: this.#format.version, bootId: this.#bootId, proxy: this.#proxy };
    const file = this.#fileOf(record.target);
    return this.#writes.run(async () => {
      try {
        await mkdir(this.#directory, { recursive: true, mode: 0o700 });
        await writeFile(`${file}.new`, `${JSON.stringify(stored)}\n`, { mode: 0o600 });
        await rename(`${file}.new`, file);
      } catch (error) {
        // An older record would tell a restarted daemon that a running pod is still waiting.
        await Promise.allSettled([`${file}.new`, file].map((path) => rm(path, { force: true })));
        throw error;
      }
    });
  }

  /** Does nothing for a mount that has gone meanwhile. */
  update(target: string, changes: Partial<T>): Promise<void> {
    return this.#orWarn(target, this.updateOrFail(target, changes));
  }

  async updateOrFail(target: string, changes: Partial<T>): Promise<void> {
    const record = this.#records.get(target);
    if (record) await this.putOrFail({ ...record, ...changes });
  }

  /** Never rejects. */
  remove(target: string): Promise<void> {
    this.#records.delete(target);
    const file = this.#fileOf(target);
    const removeBoth = async (): Promise<void> => {
      await Promise.all([file, `${file}.new`].map((path) => rm(path, { force: true })));
    };
    return this.#orWarn(target, this.#writes.run(removeBoth));
  }

  #orWarn(target: string, write: Promise<void>): Promise<void> {
    return write.catch((error: unknown) => {
      const about = { path: escapeName(target), cause: explanationOf(error) };
      this.#log.warn(about, "cannot record a mount, so a restart will forget it");
    });
  }

  #fileOf(target: string): string {
    return join(this.#directory, `${createHash("sha256").update(target).digest("hex")}.json`);
  }
}
