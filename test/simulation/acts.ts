// What a pod does to its files: only what its IDs allow on its own mount.
import type { PodKind, Step } from "./history.ts";
import { type Entry, type Mount, pathOf, through, type World } from "./world.ts";

export type Act = Extract<Step, { does: "make" | "chmod" | "chgrp" | "rename" }>;

export type Outcome = { entry: Entry; words: string } & (
  | { what: "made" | "mode" | "group" }
  | { what: "moved"; from: Entry }
);

/** A directory also gets x wherever the mode has r. */
export const modeFor = (isDirectory: boolean, mode: number): number =>
  isDirectory ? mode | ((mode & 0o444) >> 2) : mode;

export const pick = <T>(items: T[], at: number): T | undefined => items[at % items.length];

const isBelow = (entry: Entry | undefined, top: Entry): boolean =>
  entry !== undefined && (entry === top || isBelow(entry.parent, top));

/** Undefined where no entry fits. */
export function act(world: World, { user, fsGroup }: PodKind, mount: Mount, step: Act): Outcome | undefined {
  const mayWriteIn = ({ isDirectory, isFrozen, uid, gid, mode }: Entry): boolean => {
    const bits = uid === user ? mode >> 6 : [user, fsGroup].includes(through(mount, gid)) ? mode >> 3 : mode;
    return isDirectory && !isFrozen && (bits & 3) === 3;
  };
  if (step.does === "make") {
    const parent = pick(world.entries.filter(mayWriteIn), step.at);
    if (!parent) return undefined;
    const { isDirectory } = step;
    const inherits = (parent.mode & 0o2000) !== 0;
    const mode = modeFor(isDirectory, step.mode) | (inherits && isDirectory ? 0o2000 : 0);
    const label = mount.context ? undefined : parent.label;
    const entry = world.add(parent, {
      isDirectory,
      uid: user,
      gid: inherits ? parent.gid : user,
      mode,
      label,
    });
    return { what: "made", entry, words: "makes" };
  }

  const fits = ({ parent, isFrozen, uid }: Entry) =>
    parent && !isFrozen && (step.does === "rename" ? mayWriteIn(parent) : uid === user);
  const entry = pick(world.entries.filter(fits), step.at);
  if (!entry) return undefined;
  if (step.does === "chmod") {
    world.change(entry, { mode: modeFor(entry.isDirectory, step.mode) });
    return { what: "mode", entry, words: "chmods" };
  }
  if (step.does === "chgrp") {
    world.change(entry, { gid: user });
    return { what: "group", entry, words: "gives its own group to" };
  }
  const from = entry.parent;
  const places = world.entries.filter(
    (other) => mayWriteIn(other) && !isBelow(other, entry) && other !== from,
  );
  const to = pick(places, step.to);
  if (!to) return undefined;
  const words = `moves ${pathOf(entry)} to`;
  world.move(entry, to);
  return { what: "moved", entry, from, words };
}
