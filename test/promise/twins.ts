// Two trees with one history. Ours is published through the proxy, and kubelet's model sets up the other.
import { chmodSync, lchownSync, lstatSync, mkdirSync, type Stats, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { run } from "../support/run.ts";
import type { Hands } from "./hands.ts";
import type { Act, Chore, Kind } from "./history.ts";
import { accessTo, listTree, type PodSpec, setUpAsKubelet } from "./kubelet.ts";

const modeFor = (kind: Kind, mode: number): number =>
  kind === "directory" ? mode | ((mode & 0o444) >> 2) : mode;
const octal = (mode: number): string => (mode & 0o7777).toString(8);
const describe = ({ uid, gid, mode }: Stats): string => `${octal(mode)} ${uid}:${gid}`;
const exceeds = (bits: number, limit: number): boolean => (bits & ~limit) !== 0;

export class Twins {
  /** What has happened, in words. */
  readonly story: string[] = [];
  /** Our last walk may have been cut short. An entry that was frozen now would be frozen in two different states. */
  unsettled = false;
  /** The users of the pods that have started since a walk last ended. */
  readonly unsweptUsers = new Set<number>();
  readonly #theirs: string;
  readonly #hands: Hands;
  #frozen: string[] = [];
  /** kubelet tried to widen these and failed, so it did not choose to leave them private. */
  #owed: string[] = [];
  #made = 0;

  constructor(
    readonly ours: string,
    theirs: string,
    hands: Hands,
  ) {
    this.#theirs = theirs;
    this.#hands = hands;
  }

  doChore(chore: Chore): void {
    const both = (path: string): string[] => [join(this.ours, path), join(this.#theirs, path)];
    if (chore.does === "restore") {
      const { at, kind, uid, gid } = chore;
      const path = join(this.#pick(at, (stats) => stats.isDirectory()) ?? ".", `${kind}${this.#made++}`);
      const mode = modeFor(kind, chore.mode);
      for (const each of both(path)) {
        if (kind === "link") symlinkSync("nowhere", each);
        else if (kind === "file") writeFileSync(each, "");
        else mkdirSync(each);
        lchownSync(each, uid, gid);
        if (kind !== "link") chmodSync(each, mode);
      }
      this.story.push(`root makes ${path}, ${octal(mode)} ${uid}:${gid}`);
    } else if (chore.does === "freeze") {
      const path = this.#pick(chore.at, (stats, name) => name !== "." && !stats.isSymbolicLink());
      if (!path || this.unsettled) return;
      run("chattr", "+i", ...both(path));
      this.#frozen.push(path);
      this.story.push(`root makes ${path} immutable`);
    } else if (chore.does === "thaw") {
      if (this.#frozen.length === 0) return;
      run("chattr", "-i", ...this.#frozen.splice(0).flatMap(both));
      this.story.push("root makes everything mutable");
    } else {
      this.resetRoots(0o755);
    }
  }

  resetRoots(mode: number): void {
    for (const root of [this.ours, this.#theirs]) chmodSync(root, mode);
    this.story.push(`the driver resets the root to ${octal(mode)}`);
  }

  setUpTheirs(pod: PodSpec): void {
    this.#owed = setUpAsKubelet(this.#theirs, pod) ?? this.#owed;
  }

  /** Does in both trees what kubelet's pod may do. Returns a fault if ours may not, unless it is `early`. */
  async doAct(act: Act, pod: PodSpec, target: string, { early = false } = {}): Promise<string | undefined> {
    const planned = this.#plan(act, pod);
    if (!planned) return undefined;
    const { words, call, path, args } = planned;
    const doIn = (root: string) =>
      this.#hands(pod, call, ...(call === "symlinkSync" ? ["nowhere"] : []), join(root, path), ...args);
    if (early) {
      if ((await doIn(target)) !== "ok") return undefined;
      const theirs = await doIn(this.#theirs);
      this.story.push(`  at once, the pod ${words}`);
      return theirs === "ok" ? undefined : `kubelet's pod gets ${theirs}`;
    }
    if ((await doIn(this.#theirs)) !== "ok") return undefined;
    this.story.push(`  the pod ${words}`);
    const ours = await doIn(target);
    return ours === "ok" ? undefined : `only our pod gets ${ours}`;
  }

  /** Behind a pod, its own private entries keep their modes. So kubelet's twin is given those too. */
  spareOwnEntries(target: string): void {
    for (const [path, ours] of listTree(target)) {
      const isSpared = this.unsweptUsers.has(ours.uid) && (ours.mode & 0o7) === 0 && !ours.isSymbolicLink();
      if (!isSpared || path === "." || this.#frozen.includes(path)) continue;
      const theirs = join(this.#theirs, path);
      chmodSync(theirs, lstatSync(theirs).mode & ours.mode);
    }
  }

  /** How the tree that our pod sees at `target` breaks the promise, if it does. */
  brokenPromise(pod: PodSpec, target: string): string | undefined {
    const seen = listTree(target);
    const groupMember = { ...pod, user: -1 };
    for (const [path, theirs] of listTree(this.#theirs)) {
      const ours = seen.get(path);
      if (!ours) return `${path} is missing`;
      if (theirs.isSymbolicLink()) continue;
      const both = `${path} is ${describe(ours)}, and under kubelet ${describe(theirs)}`;
      if (exceeds(accessTo(theirs, pod), accessTo(ours, pod))) return `less access: ${both}`;
      const isPrivate =
        (theirs.mode & 0o7) === 0 && !this.#owed.some((owed) => `${path}/`.startsWith(`${owed}/`));
      // Mending leftovers gives every entry the pod's group, also one to which a pod gave another.
      const isMended = this.#owed.length > 0 && ours.gid === pod.fsGroup;
      const isWider =
        exceeds(ours.mode & 0o777, theirs.mode) ||
        (!isMended && exceeds(accessTo(ours, groupMember), accessTo(theirs, groupMember)));
      if (isPrivate && isWider) return `wider: ${both}`;
    }
    return undefined;
  }

  /** Changes with any write to an inode of our tree. */
  fingerprint(): string {
    return [...listTree(this.ours).values()].map(({ ctimeMs }) => ctimeMs).join();
  }

  #plan(act: Act, pod: PodSpec) {
    if (act.does === "make") {
      const parent = this.#pick(act.at, (stats) => stats.isDirectory() && (accessTo(stats, pod) & 3) === 3);
      if (!parent) return undefined;
      const [path, mode] = [join(parent, `${act.kind}${this.#made++}`), modeFor(act.kind, act.mode)];
      const [call, ...args] = {
        directory: ["mkdirSync", mode],
        file: ["writeFileSync", "", { mode }],
        link: ["symlinkSync"],
      }[act.kind];
      return { words: `makes ${path}, ${octal(mode)}`, call: `${call}`, path, args };
    }
    const path = this.#pick(act.at, (stats) => stats.uid === pod.user && !stats.isSymbolicLink());
    if (!path) return undefined;
    if (act.does === "chgrp") {
      return { words: `gives ${path} its own group`, call: "chownSync", path, args: [-1, pod.user] };
    }
    const mode = modeFor(/directory\d+$/.test(path) ? "directory" : "file", act.private ? 0o600 : 0o640);
    return { words: `sets ${path} to ${octal(mode)}`, call: "chmodSync", path, args: [mode] };
  }

  #pick(at: number, fits: (stats: Stats, path: string) => boolean): string | undefined {
    const paths = [...listTree(this.#theirs)]
      .filter(([path, stats]) => fits(stats, path))
      .map(([path]) => path);
    return paths[at % paths.length];
  }
}
