import { execFileSync } from "node:child_process";
import { chmodSync, lchownSync, linkSync, mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { expect, it } from "vitest";
import { check, usage } from "../../src/index.ts";
import { disks, libraryUnder, routes, stateDirOf, treesOn } from "../support/engine.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { du, markOf, snapshot, touchedBetween } from "../support/oracle.ts";
import { run, sized } from "../support/run.ts";
import { predict, spellings, stateOf } from "./model.ts";

const maybe = (arbitrary, freq = 2) => fc.option(arbitrary, { nil: undefined, freq });
const id = fc.constantFrom(0, 2000, 4_294_967_294);

const node = fc.record({
  kind: fc.constantFrom("dir", "dir", "file", "file", "link", "link", "symlink", "fifo"),
  parent: fc.nat(),
  target: fc.nat(),
  uid: id,
  gid: id,
  mode: fc.oneof(fc.nat(0o7777), fc.constantFrom(0o2770, 0o2550, 0o660, 0o4755, 0o2644, 0)),
  label: maybe(fc.constantFrom(...spellings.keys()), 5),
});

const wishes = fc
  .record({
    group: maybe(id, 4),
    owner: maybe(id),
    label: maybe(fc.constantFrom("u:r:t:s0", "u:r:t:s0:c9,c5", "u:r:t:s0:c3,c1,c2"), 3),
    shared: fc.constantFrom(undefined, undefined, true),
    processType: fc.constantFrom(undefined, undefined, "container_t", "spc_t"),
    policy: fc.constantFrom(undefined, "on-root-mismatch", "always"),
    modes: maybe(fc.constantFrom("kubelet", "kubelet-read-only", "keep")),
    exclude: fc.array(fc.nat(), { maxLength: 3 }),
    rootOnly: fc.constantFrom(...Array(7).fill(undefined), true),
    allowOutsideLinks: maybe(fc.boolean()),
  })
  .filter(({ group, owner, label }) => (group ?? owner ?? label) !== undefined)
  .map((all) => (all.label ? all : { ...all, shared: undefined, processType: undefined }))
  .map((all) => (all.group === undefined ? { ...all, modes: undefined } : all));

/** The first node is the root. Names such as n1 and n12 are prefixes of each other, to test excludes. */
function build(tree, nodes) {
  const directories = [];
  const others = [];
  let labels = "";
  const paths = nodes.map(({ kind, parent, target, uid, gid, mode, label }, index) => {
    const relative = index === 0 ? "." : join(directories[parent % directories.length], `n${index}`);
    const path = join(tree, relative);
    if (index === 0 || kind === "dir") {
      mkdirSync(path, { recursive: true });
      directories.push(relative);
    } else if (kind === "link" && others.length > 0) {
      linkSync(others[target % others.length], path);
      return relative;
    } else {
      if (kind === "symlink") symlinkSync(["..", "n1", "nowhere"][target % 3], path);
      else if (kind === "fifo") run("mkfifo", path);
      else writeFileSync(path, "x".repeat(target % 9000));
      others.push(path);
    }
    lchownSync(path, uid, gid);
    if (index === 0 || kind !== "symlink")
      chmodSync(path, index > 0 && kind === "fifo" ? mode & 0o777 : mode);
    if (label) labels += `# file: ${path}\nsecurity.selinux=0x${Buffer.from(label).toString("hex")}\n\n`;
    return relative;
  });
  execFileSync("setfattr", ["-h", "--restore=-"], { input: labels });
  return paths.slice(1);
}

for (const [diskIndex, type] of disks.entries()) {
  describeWith([disk(type), program("getfattr", "g++")], `random trees and wishes on ${type}`, () => {
    const scratch = useScratch();
    const newTree = treesOn(scratch, type);

    it.each(Object.keys(routes))(
      "end as the model says, with %s",
      { timeout: sized(200_000, 1_800_000) },
      async (route) => {
        const prepare = libraryUnder(scratch(), routes[route]());
        const outcomes = new Set();
        const nodes = fc.array(node, { minLength: 2, maxLength: 40, size: "max" });

        const property = fc.asyncProperty(
          nodes,
          wishes,
          fc.constantFrom(1, 2, 8),
          async (nodes, wishes, threads) => {
            const path = newTree();
            const names = build(path, nodes);
            const request = {
              ...wishes,
              path,
              exclude: wishes.exclude.map((index) => names[index % names.length]),
            };
            const before = snapshot(path);
            const { parts, written, blocked, state, names: scanned } = predict(before, request);
            outcomes.add(state);

            const everything = predict(before, { ...request, policy: "always", allowOutsideLinks: true });
            const checked = await check(request, { threads, stateDir: stateDirOf(scratch()) });
            const differing = new Set(
              checked.differences.map((difference) => before.get(difference.path).inode),
            );
            expect(differing).toEqual(new Set(everything.written.keys()));
            expect(await usage({ path, method: "walk" }, { threads })).toMatchObject(du(path));

            const result = await prepare(request, { threads });
            expect(result).toMatchObject({ state, changed: written.size, vanished: 0 });
            if (state !== "failed")
              expect({ ownership: result.ownership, label: result.label }).toEqual(parts);
            if (state !== "skipped") expect(result.scanned).toBe(scanned);
            expect(new Set(result.failures.map((failure) => before.get(failure.path).inode))).toEqual(
              blocked,
            );
            if (state !== "failed") expect(markOf(path)).toBeUndefined();

            const after = snapshot(path);
            // The mark may take the setgid bit of a root whose job failed.
            if (state === "failed") after.get(".").mode |= before.get(".").mode & 0o2000;
            for (const [name, entry] of before) {
              expect(stateOf(after.get(name)), name).toEqual(stateOf(written.get(entry.inode) ?? entry));
              expect(after.get(name).mtime, name).toBe(entry.mtime);
            }
            const needless = touchedBetween(before, after).filter(
              (name) => !written.has(before.get(name).inode),
            );
            expect(needless.filter((name) => name !== "." || written.size + blocked.size === 0)).toEqual([]);
          },
        );
        const seed = 100 * diskIndex + Object.keys(routes).indexOf(route);
        await fc.assert(property, { seed, numRuns: sized(40, 1000), endOnFailure: true });
        expect([...outcomes]).toEqual(expect.arrayContaining(["done", "failed"]));
      },
    );
  });
}
