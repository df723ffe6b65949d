// Builds the result that `prepare` and `check` share.

import type { WalkReport } from "../../platform/native/engine.ts";
import type { PrepareOptions } from "../../platform/schema/options.ts";
import type { Failure, JobState, PartResult, PrepareResult } from "../../platform/schema/results.ts";
import { toFailure } from "../../platform/tree/walk.ts";
import { systemClock } from "../../platform/util/clock.ts";
import { errnoOf } from "../../platform/util/errors.ts";
import { escapeName, quote } from "../../platform/util/escape.ts";
import { counted } from "../../platform/util/format.ts";
import type { Decision, Decisions } from "./model.ts";
import type { Tree } from "./tree.ts";

export const mostListed = 100;

const advice: Record<string, string> = {
  EROFS: "the filesystem is read-only; mount it read-write",
  ESTALE: "the mount is stale, or its directory was deleted on the server; mount it again",
  ENOTCONN: "the filesystem's server is gone; mount it again",
  EIO: "the storage reports I/O errors",
  ENOSPC: "the filesystem is full",
  EDQUOT: "a quota is used up",
  EMFILE: "the process has no descriptors left; raise its limit",
  EAGAIN: "no thread could be started, or the file is in use; try again",
  ENOMEM: "the process has no memory left; raise its limit",
  EMLINK: "it also has a name outside the tree; remove that link, or allow outside links",
};

/** For a failure that left the rest of the walk to go on, and so concerns only a part of the tree. */
const adviceOnEntry: Record<string, string> = {
  EROFS: "it is in a read-only part of the volume, such as a snapshot; exclude that part",
  ENOENT: "it is listed, but it is renamed again and again, or the storage denies that it exists; try again",
  ESTALE: "it is listed, but the server calls it stale again and again; try again",
};

/** vfat, exFAT, NTFS and SMB keep no owner or mode for each file, and take them from these options instead. */
const fixingOption = /^(uid|gid|[ufd]mask|(file|dir)_mode)=/;

function whyDenied({ fsType, superOptions }: Tree["mount"], endedEarly: boolean): string {
  const fixing = fsType === "tmpfs" ? [] : superOptions.filter((option) => fixingOption.test(option));
  if (fixing.length > 0) {
    const options = escapeName(fixing.join(","));
    return `this ${escapeName(fsType)} mount takes every owner, group and mode from its mount options (${options}); mount it with the gid= and masks that you want`;
  }
  if (fsType.startsWith("nfs") && process.geteuid?.() === 0) {
    return "the server denies this to root, as an export with root squash does; export it with no_root_squash, or make the change on the server";
  }
  return endedEarly
    ? "the filesystem refuses this everywhere, as NFS with root squash does; change the export, or do not ask for it"
    : "it may be immutable (see lsattr) or not yours; mend it, or exclude it";
}

function explain(mount: Tree["mount"], { path, op, code }: Failure, endedEarly: boolean): string {
  if (op === "verify") {
    return "the root did not keep its new owner, group or mode: the mount may fix them (see its options), or CAP_FSETID is missing";
  }
  if (op === "chown" && code === "EOPNOTSUPP" && endedEarly)
    return "the storage ignores or does not support a change of group; set the group in its mount options or on its server";
  if (op === "settle")
    return "entries kept being moved during the walk, so some may have been missed; try again";
  if (op === "link" && code === "ENOMEM") {
    return "over 100,000 files have hard links that this mount's inode numbers do not show; allow outside links";
  }
  const onEntry = endedEarly || path === "." ? undefined : adviceOnEntry[code];
  const hint =
    code === "EPERM" || code === "EACCES" ? whyDenied(mount, endedEarly) : (onEntry ?? advice[code]);
  const what = op === "link" ? `"${path}" was left alone` : `${op} of "${path}" failed with ${code}`;
  return hint ? `${what}: ${hint}` : what;
}

export class ResultBuilder {
  readonly #failures: Failure[] = [];
  readonly #counts = { scanned: 1, changed: 0, vanished: 0, failed: 0 };
  readonly #warnings: string[] = [];
  readonly #mountsSkipped: string[] = [];
  readonly #project = { untaggable: 0, foreign: 0 };
  #cause?: string;
  readonly #tree: Tree;
  readonly #options: PrepareOptions;
  readonly #startedAt: number;

  constructor(tree: Tree, options: PrepareOptions) {
    this.#tree = tree;
    this.#options = options;
    this.#startedAt = systemClock.elapsed();
  }

  get hasFailed(): boolean {
    return this.#counts.failed > 0 || this.#cause !== undefined;
  }

  add(report: WalkReport): void {
    for (const key of ["scanned", "changed", "vanished", "failed"] as const) this.#counts[key] += report[key];
    this.#project.untaggable += report.untaggable;
    this.#project.foreign += report.foreign;
    this.#failures.push(...report.failures.map(toFailure));
    this.#mountsSkipped.push(...report.mounts.map(escapeName).sort());
    for (const path of report.droppedSetId) {
      this.warn(`${quote(path)} lost its set-ID bits, because another user may have written to it meanwhile`);
    }
    if (report.fatal)
      this.#cause ??= `ended early: ${explain(this.#tree.mount, toFailure(report.fatal), true)}`;
  }

  warn(warning: string): void {
    this.#warnings.push(warning);
  }

  /** A mistyped exclude protects nothing, and the walk would not show that. */
  async warnOfIdleExcludes(exclude: string[]): Promise<void> {
    for (const path of exclude.length > 0 ? await this.#tree.absentPaths(exclude) : []) {
      const hint = /[*?[]/.test(path.toString())
        ? "it takes no wildcards"
        : "it is a path from the root, not a name";
      this.warn(`exclude ${quote(path)} matches nothing; ${hint}`);
    }
  }

  warnOfPrivateEntries(count: number): void {
    if (count === 0) return;
    const entries = counted(count, "private entry", "private entries");
    this.warn(
      `keep-private leaves ${entries} closed to the group, so other users are denied there; the modes kubelet open them`,
    );
  }

  /** Records a failed system call that concerns the whole job. Any other error is thrown on. */
  fail(op: string | undefined, error: unknown, cause?: string): void {
    const code = errnoOf(error);
    if (code === undefined) throw error;
    const failure = { path: ".", op: op ?? (error as NodeJS.ErrnoException).syscall ?? "walk", code };
    this.#counts.failed++;
    this.#failures.push(failure);
    this.#cause ??= cause ?? `ended early: ${explain(this.#tree.mount, failure, true)}`;
  }

  /** `walked` is the action of each part that is not skipped. */
  build(
    state: JobState,
    decisions: Decisions,
    walked: PartResult["action"],
    details: Partial<PrepareResult> = {},
  ): PrepareResult {
    const part = (decision: Decision): PartResult =>
      decision === "walk" ? { action: walked } : { action: "skipped", reason: decision };
    const [first] = this.#failures;
    const cause = this.#cause ?? (first && explain(this.#tree.mount, first, false));
    const { id = newJobId(), project } = this.#options;
    return {
      id,
      path: escapeName(this.#tree.path),
      state,
      ...(decisions.ownership && { ownership: part(decisions.ownership) }),
      ...(decisions.label && { label: part(decisions.label) }),
      ...this.#counts,
      failures: this.#failures.slice(0, mostListed),
      warnings: [...this.#tree.warnings, ...this.#warnings].slice(0, mostListed),
      mountsSkipped: this.#mountsSkipped.slice(0, mostListed),
      seconds: Math.round((systemClock.elapsed() - this.#startedAt) * 1000) / 1e6,
      ...(cause && { cause }),
      ...details,
      ...(project && { project: { id: project.id, ...this.#project } }),
    };
  }
}

/** Not a secret, so it spares the start-up cost of node:crypto. */
function newJobId(): string {
  return Date.now().toString(36) + Math.random().toString(36).slice(2, 10);
}
