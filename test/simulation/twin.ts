// The same volume on a node where each pod's walk is done in the plainest way: whole, and before the pod starts. It
// is written from kubelet's pkg/volume/volume_linux.go and from the manual, and shares no code with volready.
//
// A walk happens at some moment between a pod's arrival and its start, and may or may not have happened for a pod
// that never starts. So the twin keeps every tree that such a node could have by now.
import type { Seen } from "./edges/kernel.ts";
import type { PodKind, Setting } from "./history.ts";
import { groupOf } from "./pod.ts";

export interface State extends Readonly<Seen> {
  readonly isDirectory: boolean;
  readonly isImmutable: boolean;
}

/** By the entries' IDs. The root is first. */
export type Tree = readonly State[];
export type Trees = readonly { tree: Tree }[];
export type Change = (tree: Tree) => Tree;

const isSame = (one: State, other: State): boolean =>
  one === other ||
  (one.gid === other.gid && one.mode === other.mode && one.uid === other.uid && one.label === other.label);

const hashOf = (tree: Tree, done: number): number =>
  tree.reduce((hash, { uid, gid, mode }) => Math.imul(hash, 31) + uid * 7 + gid * 4099 + mode, done) &
  0x3fffffff;

export function bitsOf(modes: Setting["modes"], isDirectory: boolean): number {
  if (modes === "keep") return 0;
  if (modes === "kubelet-read-only") return isDirectory ? 0o2550 : 0o440;
  return isDirectory ? 0o2770 : 0o660;
}

export const hasBits = (modes: Setting["modes"], { isDirectory, mode }: State): boolean =>
  (bitsOf(modes, isDirectory) & ~mode) === 0;

/** kubelet's walk for a pod, with the differences that the settings ask for. */
export function walkFor(pod: PodKind, { modes, owner }: Pick<Setting, "modes" | "owner"> = {}): Change {
  const gid = groupOf(pod);
  const newOwner = owner && pod.namesUser ? pod.user : undefined;
  const walked = (state: State, id: number): State => {
    if (state.isImmutable) return state;
    const uid = newOwner ?? state.uid;
    const isOwn = pod.namesUser ? uid === pod.user : uid !== 0;
    const staysPrivate = modes === "keep-private" && id > 0 && (state.mode & 7) === 0 && isOwn;
    const mode = state.mode | (staysPrivate ? 0 : bitsOf(modes, state.isDirectory));
    return uid === state.uid && gid === state.gid && mode === state.mode
      ? state
      : { isDirectory: state.isDirectory, isImmutable: false, uid, gid, mode, label: state.label };
  };
  return (tree) => {
    const [root] = tree;
    const matches = root.gid === gid && root.uid === (newOwner ?? root.uid) && hasBits(modes, root);
    return gid === undefined || (matches && pod.policy !== "Always") ? tree : tree.map(walked);
  };
}

/** The same walk, where a user has taken over another's files: its private ones get only the owner's bits. */
export const keepingOwnPrivate =
  (walk: Change, { user }: PodKind): Change =>
  (tree) =>
    walk(tree).map((state, id) => {
      const { mode } = tree[id];
      return id > 0 && state.uid === user && (mode & 7) === 0
        ? { ...state, mode: mode | (state.mode & 0o700) }
        : state;
    });

/** The same walk, where the private entries that may be the pod's keep their modes. */
export const keepingPrivate =
  (walk: Change, { user, namesUser }: PodKind): Change =>
  (tree) =>
    walk(tree).map((state, id) => {
      const { uid, mode } = tree[id];
      const mayBeOwn = namesUser ? uid === user : uid !== 0;
      return id > 0 && mayBeOwn && (mode & 7) === 0 && mode !== state.mode ? { ...state, mode } : state;
    });

/** The same walk, where some entries stay as they are. */
export const sparing =
  (walk: Change, isSpared: (state: State, id: number) => boolean): Change =>
  (tree) =>
    walk(tree).map((state, id) => (isSpared(tree[id], id) ? tree[id] : state));

/** `idmap: group-and-owner` may give the pod's user the files of the one who owns them all. */
export const takeOverFor =
  ({ user }: PodKind): Change =>
  (tree) => {
    const owners = new Set(tree.map(({ uid }) => uid).filter((uid) => uid !== 0 && uid !== user));
    return owners.size === 1
      ? tree.map((state) => (owners.has(state.uid) ? { ...state, uid: user } : state))
      : tree;
  };

/** CRI-O's relabel, which it skips where the root has the label. */
export const relabelFor =
  (label: string | undefined): Change =>
  (tree) =>
    label === undefined || tree[0].label === label
      ? tree
      : tree.map((state) => (state.isImmutable ? state : { ...state, label }));

interface Possibility {
  tree: Tree;
  /** A bit for each of the pending changes that has happened. */
  done: number;
}

export class Twin {
  #possible: Possibility[];
  /** What may happen at any moment, and more than once. */
  readonly #pending = new Map<object, { bit: number; changes: Change[] }>();

  constructor(root: State) {
    this.#possible = [{ tree: [root], done: 0 }];
  }

  get possible(): Trees {
    return this.#possible;
  }

  /** The trees in which the change has not happened yet. */
  without(key: object): Trees {
    const { bit = 0 } = this.#pending.get(key) ?? {};
    return this.#possible.filter(({ done }) => !(done & bit));
  }

  /** From now on any of `changes` may happen, until `key` is finished or withdrawn. */
  allow(key: object, ...changes: Change[]): void {
    if (this.#pending.has(key)) return;
    const taken = [...this.#pending.values()].reduce((bits, { bit }) => bits | bit, 0);
    this.#pending.set(key, { bit: ~taken & (taken + 1), changes });
    this.#replace(this.#possible);
  }

  /** The change has happened by now. */
  finish(key: object): void {
    const { bit } = this.#pending.get(key);
    this.#possible = this.#possible.filter(({ done }) => done & bit);
    this.withdraw(key);
  }

  /** The change may have happened, and no longer will. */
  withdraw(key: object): void {
    const { bit = 0 } = this.#pending.get(key) ?? {};
    if (this.#pending.delete(key))
      this.#replace(this.#possible.map(({ tree, done }) => ({ tree, done: done & ~bit })));
  }

  /** One of `changes` happens now. */
  apply(...changes: Change[]): void {
    this.#replace(
      this.#possible.flatMap(({ tree, done }) => changes.map((change) => ({ tree: change(tree), done }))),
    );
  }

  change(id: number, fields: Partial<State>): void {
    this.apply((tree) => tree.with(id, { ...tree[id], ...fields }));
  }

  /** A walk that is under way may have listed the directory already, and may or may not have changed it yet. */
  add(made: (tree: Tree) => State): void {
    if (this.#pending.size === 0) {
      this.apply((tree) => [...tree, made(tree)]);
      return;
    }
    const states = this.#possible.map(({ tree }) => made(tree));
    const distinct = states.filter((state, at) => states.findIndex((other) => isSame(state, other)) === at);
    this.apply(...distinct.map((state) => (tree: Tree) => [...tree, state]));
  }

  #replace(given: Possibility[]): void {
    if (given.length === 1 && this.#pending.size === 0) {
      this.#possible = given;
      return;
    }
    const possible: Possibility[] = [];
    // A few pods that wait together make thousands of trees.
    const byHash = new Map<number, Possibility[]>();
    const keep = (tree: Tree, done: number): void => {
      const hash = hashOf(tree, done);
      const alike = byHash.get(hash) ?? [];
      if (
        alike.some((other) => other.done === done && other.tree.every((state, id) => isSame(state, tree[id])))
      )
        return;
      possible.push({ tree, done });
      byHash.set(hash, [...alike, { tree, done }]);
    };
    for (const { tree, done } of given) keep(tree, done);
    for (const { tree, done } of possible)
      for (const { bit, changes } of this.#pending.values())
        for (const change of changes) keep(change(tree), done | bit);
    this.#possible = possible;
  }
}
