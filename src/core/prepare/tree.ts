// All that carrying out a plan does to a tree, through the addon.
import { selinuxState } from "../../platform/host/selinux.ts";
import { engine, type StateOrder, type Walk, type WalkReport } from "../../platform/native/engine.ts";
import { mountTable } from "../../platform/native/mounts.ts";
import { peekAddon } from "../../platform/native/peek.ts";
import { startsAddon } from "../../platform/native/starts.ts";
import type { WalkOptions } from "../../platform/schema/options.ts";
import type { IdMapping, PrepareResult } from "../../platform/schema/results.ts";
import { lockTree, refuseOtherWriters } from "../../platform/tree/lock.ts";
import { blockFilesystems, contextOf, type Mount, readMounts } from "../../platform/tree/mountinfo.ts";
import { nfsTypes } from "../../platform/tree/nfs-place.ts";
import type { Opener, Opening, OpenRoot } from "../../platform/tree/opener.ts";
import type { Root } from "../../platform/tree/root.ts";
import { scanFor } from "../../platform/tree/scan.ts";
import { refuseSystemDirectory } from "../../platform/tree/system-dirs.ts";
import { runWalk } from "../../platform/tree/walk.ts";
import { MountLost } from "../../platform/util/errors.ts";
import { isAtOrBelow, podMountOf } from "../../platform/util/paths.ts";
import { rememberCount, withEstimates } from "../quota/estimate.ts";
import type { DesiredState } from "./desired.ts";
import { formatMapping, parseMapping } from "./mapping.ts";
import { MarkStore } from "./mark.ts";
import type { Mark } from "./mark-format.ts";
import { defaultStateDir } from "./mark-record.ts";
import type { Decisions, Observed, PodStart, View } from "./model.ts";
import { refuseWithoutPrivilege } from "./privilege.ts";
import type { Served } from "./served.ts";

/** A network or FUSE mount looks whole even where it shows one directory of its server. */
const selfContained = new Set([...blockFilesystems, "ext2", "ext3", "f2fs", "zfs", "tmpfs", "overlay"]);
/** The share of a sample that one user must own to count as the previous pod's. */
const clearMajority = 0.9;
/** A root with this many spellings may have more: see `kMostAlike` in native/sys/mounts/mount_table.cc. */
const mostSpellings = 8;

/** Loaded on use, since a skip through the CLI never needs them. */
const servedFiles = () => import("./served.ts");
const remounting = () => import("../../platform/tree/remount.ts");

const canonical = (label: string | undefined): string | undefined =>
  label && (engine().canonicalLabel(label) ?? label);

export interface WalkHooks extends WalkOptions {
  /** The walk's first write waits for this. False stops the walk. */
  beforeWrite?: () => Promise<boolean>;
  onStart?: (walk: Pick<Walk, "counters" | "becomeSweep">) => void;
}

/** An open tree. It keeps its mount busy until it is closed. */
export class Tree {
  readonly path: string;
  /** The same for every mount that shows this root. */
  readonly key: string;
  isLocked = false;
  #open: OpenRoot;
  #marks: MarkStore | undefined;
  readonly #reopen: () => Promise<OpenRoot>;
  readonly #stateDir: string;

  private constructor(open: OpenRoot, reopen: () => Promise<OpenRoot>, stateDir: string) {
    this.path = open.root.path;
    this.key = open.root.key;
    this.#open = open;
    this.#reopen = reopen;
    this.#stateDir = stateDir;
  }

  static async open(
    opener: Opener,
    path: string,
    opening: Opening,
    stateDir = defaultStateDir(),
  ): Promise<Tree> {
    const open = (): Promise<OpenRoot> => opener.open(path, opening);
    return new Tree(await open(), open, stateDir);
  }

  get #root(): Root {
    return this.#open.root;
  }

  get device(): string {
    return `${this.#root.facts.dev}`;
  }

  get mount(): Mount {
    return this.#root.mount;
  }

  /** What other nodes have done to the tree, or may have done unseen. */
  get warnings(): string[] {
    return [...(this.#marks?.shared?.warnings ?? [])];
  }

  /** Whether either tree holds the other. */
  overlaps(other: Tree): boolean {
    if (this.#root.facts.mountId !== other.#root.facts.mountId) return false;
    const [first = "", second = ""] = [this, other].map((tree) =>
      tree.#root.facts.realPath.toString("latin1"),
    );
    return isAtOrBelow(first, second) || isAtOrBelow(second, first);
  }

  /** Refuses a system directory. */
  async observe(desired: DesiredState, start?: PodStart): Promise<Observed> {
    const root = this.#root;
    refuseSystemDirectory(root);
    const { facts, mount } = root;
    const { uid, gid, mode, isDirectory, hasNamedAcl } = facts;
    const asksLabel = desired.label !== undefined;
    // Under SELinux every file shows a label, even one that cannot be set.
    const hasFixedLabels = (): boolean =>
      mount.device !== "" && !mount.superOptions.includes("seclabel") && selinuxState() !== "off";
    this.#marks = await MarkStore.read(root, this.#stateDir, desired);
    // A pod's plan depends on every other pod of the volume. A request needs only to know that there are some.
    const spellings =
      start && root.spellings.length >= mostSpellings
        ? (await mountTable().allSpellings(facts.mountId, facts.realPath)).map((path) =>
            path.toString("latin1"),
          )
        : root.spellings;
    return {
      now: Date.now(),
      root: {
        uid,
        gid,
        mode,
        isDirectory,
        hasNamedAcl,
        label: asksLabel ? canonical(facts.label) : undefined,
      },
      mount: {
        storage: blockFilesystems.has(mount.fsType)
          ? "block"
          : nfsTypes.includes(mount.fsType)
            ? "nfs"
            : "other",
        isReplaceable: facts.isMountRoot && isDirectory && !facts.hasMountsBelow,
        isReadOnly: facts.readOnly,
        isMapped: mount.isMapped,
        context: canonical(contextOf(mount)),
        takesLabels: asksLabel && facts.labelError !== "EOPNOTSUPP" && !hasFixedLabels(),
        hasSeclabel: mount.superOptions.includes("seclabel"),
        takesContext:
          start?.context !== undefined && (await remounting()).whyNoLabelByMount(mount) === undefined,
      },
      marks: this.#marks.own,
      marksAbove: this.#marks.above,
      lastMapping: parseMapping(facts.lastMapping),
      served:
        desired.modes === "needed" ? await (await servedFiles()).readServed(root, this.#stateDir) : undefined,
      podMounts: spellings.flatMap((path) => podMountOf(path) ?? []),
      unmappedPodMounts: start?.inUserNamespace
        ? readMounts().flatMap(({ isMapped, mountPoint }) => (!isMapped && podMountOf(mountPoint)) || [])
        : undefined,
    };
  }

  refuseOtherWriters(): void {
    refuseOtherWriters(this.#root);
  }

  refuseWithoutPrivilege(decisions: Decisions, desired: DesiredState): void {
    refuseWithoutPrivilege(this.#root, decisions, desired);
  }

  /** Holds the tree against other writers until it is closed or its mount is replaced. */
  async lock(): Promise<void> {
    await lockTree(this.#root);
    this.isLocked = true;
  }

  absentPaths(paths: string[]): Promise<Buffer[]> {
    return peekAddon().absentPaths(this.#root.handle, paths);
  }

  /** The user who owns nearly all of a sample, in which root's entries and those of `except` do not count. */
  async usualOwner(except?: number): Promise<number | null> {
    const sample = await startsAddon().sampleOwners(this.#root.handle);
    const owners = sample.filter((uid) => uid !== 0 && uid !== except).sort((a, b) => a - b);
    const median = owners[owners.length >> 1] ?? null;
    return owners.filter((uid) => uid === median).length >= owners.length * clearMajority ? median : null;
  }

  /** How far the storage's clock is ahead. A chmod that changes nothing makes a server stamp the root with its time. */
  async clockSkew(): Promise<number> {
    const { facts, mount, handle } = this.#root;
    if (facts.filesystemId !== "" || mount.fsType === "tmpfs") return 0;
    const now = await startsAddon()
      .addModeBits(handle, 0)
      .catch(() => Date.now());
    return now - Date.now();
  }

  async walk(
    order: StateOrder,
    { exclude, allowOutsideLinks }: DesiredState,
    hooks: WalkHooks,
  ): Promise<WalkReport> {
    const root = this.#root;
    const showsEveryName =
      root.isWholeFilesystem && selfContained.has(root.mount.fsType) && exclude.length === 0;
    const isWhole = (order.task === "prepare-below" || order.task === "check") && !order.only;
    const only = order.only?.filter((path) => !exclude.some((top) => isAtOrBelow(`/${path}`, `/${top}`)));
    const guardLinks = !allowOutsideLinks && !showsEveryName;
    const full = {
      ...order,
      only,
      exclude,
      guardLinks,
      hasMountsBelow: root.hasMountsBelow,
      ...(isWhole && scanFor(root)),
    };
    const options = isWhole
      ? withEstimates(root, { ...hooks, beforeWalk: undefined } as WalkHooks)
      : undefined;
    await options?.beforeWalk?.();
    const report = await runWalk(root, full, options ?? hooks, hooks.beforeWrite, hooks.onStart);
    if (isWhole && report.failed === 0 && !hooks.signal?.aborted)
      rememberCount(root, { state: "done", scanned: report.scanned + 1 });
    return report;
  }

  async writeMark(mark: Mark, followsWrites: boolean): Promise<PrepareResult["mark"]> {
    this.#marks ??= await MarkStore.read(this.#root, this.#stateDir, {});
    return this.#marks.write(mark, followsWrites);
  }

  /** Whether another node has been setting other IDs. The last call before the mark is cleared is `final`. */
  async isContested(final: boolean): Promise<boolean> {
    const shared = this.#marks?.shared;
    if (final) await shared?.stopWatching();
    // A server that fails here fails the job's own calls too.
    await shared?.lookForConflicts().catch(() => {});
    return shared?.isContested ?? false;
  }

  writeLastMapping(mapping: IdMapping | undefined): Promise<void> {
    return startsAddon().setLastMapping(this.#root.handle, formatMapping(mapping));
  }

  async writeServed(served: Served): Promise<void> {
    return (await servedFiles()).writeServed(this.#root, this.#stateDir, served);
  }

  dropSetgid(): Promise<void> {
    return engine().dropSetgid(this.#root.handle);
  }

  async addModeBits(bits: number): Promise<void> {
    await startsAddon().addModeBits(this.#root.handle, bits);
  }

  map(mapping: IdMapping): Promise<void> {
    return this.#thenReopen(() => startsAddon().mapMount(this.#root.handle, mapping));
  }

  remount(context: string | undefined, { mapping }: View, subPaths?: string[]): Promise<void> {
    return this.#thenReopen(async () => {
      const path = this.#root.facts.realPath.toString();
      await this.#root.close();
      await (await remounting()).mountAnew(path, context, { mapping, subPaths });
    });
  }

  close(): Promise<void> {
    return this.#open.close();
  }

  /** After any error but `MountLost` the mount is as it was. The handle may be stale, so it is opened again in any case. */
  async #thenReopen(replaceMount: () => Promise<void>): Promise<void> {
    const failure: unknown[] = [];
    await replaceMount().catch((error: unknown) => failure.push(error));
    if (failure[0] instanceof MountLost) throw failure[0];
    const old = this.#open;
    // The old use ends last, so that an unpublish never finds the path unused in between.
    this.#open = await this.#reopen().catch((error: unknown) => {
      throw new MountLost(this.path, error);
    });
    this.isLocked = false;
    this.#marks = undefined;
    await old.close();
    if (failure.length > 0) throw failure[0];
  }
}
