// The benchmark's trees, and the check of their end state by find and getfattr.
import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { mountDisk } from "../../test/support/mounts.ts";
import { notPreparedFor } from "../../test/support/oracle.ts";
import { run, shell } from "../../test/support/run.ts";
import type { Scratch } from "../../test/support/scratch.ts";

export type Filesystem = "xfs" | "ext4";

const filesPerDirectory = 60;
const directoriesPerGroup = 50;

export function mountFor(scratch: Scratch, filesystem: Filesystem, files: number): string {
  return mountDisk(scratch, filesystem, { megabytes: Math.max(4096, Math.ceil(files / 150)) });
}

function directoryOf(root: string, file: number): string {
  const leaf = Math.floor(file / filesPerDirectory);
  return `${root}/g${Math.floor(leaf / directoriesPerGroup)}/d${leaf % directoriesPerGroup}`;
}

/** The entries that a pod could have made, as find's tests. */
const podsEntries = "-mindepth 1 ! -type l";

export const newestCountOf = (root: string, share: number): number =>
  Math.ceil(Number(shell(root, `find . ${podsEntries} -printf x | wc -c`)) * share);

/** A script that gives the newest entries the modes that a pod with the usual umask creates them with. */
export const asNewlyMade = (count: number): string =>
  `find . ${podsEntries} -printf '%T@ %p\\0' | LC_ALL=C sort -zn | tail -zn ${count} | cut -zd ' ' -f 2- | xargs -0 chmod g-w`;

/** Adds files `from` up to `to` of a three-level tree. One in ten holds data. */
export function growTree(root: string, from: number, to: number, { flat = false } = {}): string {
  let directory = "";
  for (let file = from; file < to; file++) {
    const next = flat ? root : directoryOf(root, file);
    if (next !== directory) mkdirSync(next, { recursive: true, mode: 0o755 });
    directory = next;
    writeFileSync(`${directory}/file-${file}`, file % 10 === 0 ? "x".repeat(100) : "", { mode: 0o644 });
  }
  return root;
}

export interface State {
  group: string;
  label: string;
}

let states = 0;

/** A group and a label that differ from all recent ones. */
export function freshState(): State {
  states++;
  return {
    group: String(2000 + states),
    label: `system_u:object_r:container_file_t:s0:c${100 + (states % 800)},c1000`,
  };
}

export function expectGroup(root: string, { group }: State): void {
  assert.equal(run("find", root, "!", "-gid", group, "-print", "-quit"), "", "an entry has the wrong group");
}

export function expectLabel(root: string, { label }: State): void {
  const labelled = shell(
    root,
    `getfattr -RPh -n security.selinux . | grep -cxF 'security.selinux="${label}"'`,
  );
  assert.equal(labelled, shell(root, "find . | wc -l"), "an entry has the wrong label");
}

export function expectPrepared(root: string, state: State): void {
  assert.deepEqual(notPreparedFor(root, Number(state.group)), []);
  expectLabel(root, state);
}

export const narrowModes = (root: string): string => run("chmod", "-R", "g-ws", root);
