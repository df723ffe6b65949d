// What a pod does to its files: only what its IDs allow on its own mount.
import { type Entry, pathOf, swapped } from "./edges/disk.ts";
import type { Kernel } from "./edges/kernel.ts";
import type { Act } from "./history.ts";
import { accessOf, type Pod } from "./pod.ts";

/** `refused` is a rename that failed with EXDEV, since the two are in different projects. */
export type Outcome = { entry: Entry; words: string } & (
  | { what: "made" | "mode" | "group" | "refused" }
  | { what: "moved"; from: Entry }
);

/** A directory also gets x wherever the mode has r. */
export const modeFor = (isDirectory: boolean, mode: number): number =>
  isDirectory ? mode | ((mode & 0o444) >> 2) : mode;

export const pick = <T>(items: T[], at: number): T | undefined => items[at % items.length];

const isBelow = (entry: Entry | undefined, top: Entry): boolean =>
  entry !== undefined && (entry === top || isBelow(entry.parent, top));

/** Undefined where no entry fits. */
export function act(kernel: Kernel, { kind, mount }: Pod, step: Act): Outcome | undefined {
  const disk = kernel.volume;
  const access = (entry: Entry): number =>
    entry.isImmutable ? 0 : accessOf(kind, kernel.seen(mount, entry));
  const mayWriteIn = (entry: Entry): boolean => entry.isDirectory && (access(entry) & 3) === 3;
  const ownGroup = swapped(kind.user, mount.mapping?.group);
  if (step.does === "make") {
    const parent = pick(disk.entries.filter(mayWriteIn), step.at);
    if (!parent) return undefined;
    const { isDirectory } = step;
    const inherits = (parent.mode & 0o2000) !== 0;
    const entry = disk.add(parent, {
      isDirectory,
      uid: swapped(kind.user, mount.mapping?.owner),
      gid: inherits ? parent.gid : ownGroup,
      mode: modeFor(isDirectory, step.mode) | (inherits && isDirectory ? 0o2000 : 0),
      label: kernel.context ? undefined : parent.label,
    });
    return { what: "made", entry, words: "makes" };
  }

  const fits = (entry: Entry) =>
    entry.parent &&
    !entry.isImmutable &&
    (step.does === "rename" ? mayWriteIn(entry.parent) : access(entry) & 8);
  const entry = pick(disk.entries.filter(fits), step.at);
  if (!entry) return undefined;
  if (step.does === "chmod") {
    disk.change(entry, { mode: modeFor(entry.isDirectory, step.mode) });
    return { what: "mode", entry, words: "chmods" };
  }
  if (step.does === "chgrp") {
    disk.change(entry, { gid: ownGroup });
    return { what: "group", entry, words: "gives its own group to" };
  }
  const from = entry.parent;
  const places = disk.entries.filter(
    (other) => mayWriteIn(other) && !isBelow(other, entry) && other !== from,
  );
  const to = pick(places, step.to);
  if (!to) return undefined;
  if (to.projectId && to.projectId !== entry.projectId)
    return { what: "refused", entry, words: "cannot move" };
  const words = `moves ${pathOf(entry)} to`;
  disk.move(entry, to);
  return { what: "moved", entry, from, words };
}
