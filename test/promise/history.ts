// A volume's life, as data. A step names its entry by a number, so any step can be left out and the rest still play.
import fc from "fast-check";
import type { PodSpec } from "./kubelet.ts";

export type Kind = "directory" | "file" | "link";

/** What root does while no pod has the volume. */
export type Chore =
  | { does: "restore"; at: number; kind: Kind; mode: number; uid: number; gid: number }
  | { does: "freeze"; at: number }
  | { does: "thaw" }
  | { does: "reset the root's mode" };

/** What a pod does, with its own IDs. */
export type Act =
  | { does: "make"; at: number; kind: Kind; mode: number }
  | { does: "chmod"; at: number; private: boolean }
  | { does: "chgrp"; at: number };

export interface Start {
  before: Chore[];
  pod: PodSpec;
  /** The daemon is killed about now. kubelet then tries again, unless the pod was deleted meanwhile. */
  kill?: "retried" | "deleted";
  /** Entries that the pod makes private as soon as it runs, which may be during a sweep. */
  hides: number[];
  /** It is deleted straight after that. */
  brief: boolean;
  acts: Act[];
}

export type History = Start[];

const weighted = <T>(...choices: [number, fc.Arbitrary<T>][]): fc.Arbitrary<T> =>
  fc.oneof(...choices.map(([weight, arbitrary]) => ({ weight, arbitrary })));
const step = <T extends object>(does: string, fields: T) => fc.record({ does: fc.constant(does), ...fields });
const upTo = <T>(maxLength: number, item: fc.Arbitrary<T>) => fc.array(item, { maxLength, size: "max" });

const at = fc.nat(99);
const kind = fc.constantFrom("directory", "directory", "file", "file", "file", "link");
/** A directory also gets x wherever this has r. */
const mode = fc.constantFrom(0o600, 0o600, 0o400, 0o640, 0o644, 0o660);
const restore = step("restore", {
  at,
  kind,
  mode,
  uid: fc.constantFrom(0, 1000, 1000, 1001),
  gid: fc.constantFrom(0, 1000, 2000, 2000, 3000),
});
const freeze = step("freeze", { at });
const chore = weighted<unknown>([2, freeze], [2, step("thaw", {})], [1, step("reset the root's mode", {})]);
const act = weighted<unknown>(
  [4, step("make", { at, kind, mode })],
  [3, step("chmod", { at, private: fc.constantFrom(true, true, false) })],
  [1, step("chgrp", { at })],
);

const start = (before: fc.Arbitrary<unknown[]>) =>
  fc.record({
    before,
    pod: fc.record({
      user: fc.constantFrom(1000, 1000, 1001),
      fsGroup: fc.constantFrom(2000, 2000, 2000, 2000, 3000, 3000, 4000),
      policy: fc.constantFrom("OnRootMismatch", "OnRootMismatch", "OnRootMismatch", "Always", undefined),
    }),
    kill: fc.constantFrom(undefined, undefined, undefined, undefined, "retried", "retried", "deleted"),
    hides: weighted<number[]>([2, fc.constant([])], [1, upTo(2, at)]),
    brief: fc.constantFrom(false, false, false, true),
    acts: upTo(5, act),
  });

const first = start(
  fc
    .tuple(upTo(10, restore), fc.constantFrom(0, 0, 1), freeze)
    .map(([tree, frozen, one]) => [...tree, ...(frozen ? [one] : [])]),
);
const later = start(weighted<unknown[]>([3, fc.constant([])], [1, upTo(2, chore)]));

export function randomHistories(seed: number, count: number): History[] {
  const history = fc.tuple(first, later, later, later, later, later);
  return fc.sample(history, { seed, numRuns: count, unbiased: true }) as History[];
}

const plainly = (pod: PodSpec, ...acts: Act[]): Start => ({ before: [], pod, hides: [], brief: false, acts });

/** Played whatever the seed. Another user gets read-only entries, which kubelet makes writable. */
export const readOnlyEntriesChangeHands: History = [
  plainly(
    { user: 1000, fsGroup: 2000 },
    { does: "make", at: 0, kind: "file", mode: 0o400 },
    { does: "make", at: 0, kind: "directory", mode: 0o400 },
  ),
  plainly({ user: 1001, fsGroup: 3000, policy: "OnRootMismatch" }),
];

const lessOne = <T>(items: T[]): T[][] => items.map((_, at) => items.toSpliced(at, 1));

/** Each history that lacks one step of this one, the largest cuts first. */
export function simpler(history: History): History[] {
  const changed = (change: (start: Start) => Partial<Start>[]) =>
    history.flatMap((start, at) => change(start).map((fields) => history.with(at, { ...start, ...fields })));
  return [
    ...lessOne(history),
    ...changed(({ acts }) => (acts.length > 1 ? [{ acts: [] }] : [])),
    ...changed(({ before }) => (before.length > 3 ? [{ before: before.slice(before.length / 2) }] : [])),
    ...changed(({ kill, brief, hides, before, acts }) => [
      ...(kill ? [{ kill: undefined }] : []),
      ...(brief ? [{ brief: false }] : []),
      ...lessOne(hides).map((rest) => ({ hides: rest })),
      ...lessOne(before).map((rest) => ({ before: rest })),
      ...lessOne(acts).map((rest) => ({ acts: rest })),
    ]),
  ];
}
