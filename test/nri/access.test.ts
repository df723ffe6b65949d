// Random trees and pods under `modes: needed`. The kernel judges: a shell runs as each user and asks access(2).
import { chmodSync, chownSync, mkdirSync, writeFileSync } from "node:fs";
import fc from "fast-check";
import { expect, it } from "vitest";
import { describeWith, program, root, useScratch } from "../support/needs.ts";
import { snapshot } from "../support/oracle.ts";
import { run, sized } from "../support/run.ts";
import { startRig } from "./rig.ts";

const uid = fc.constantFrom(0, 1000, 1001, 1002);
const gid = fc.constantFrom(0, 50, 1000, 2000, 3000);
const mode = fc.oneof(fc.constantFrom(0o755, 0o644, 0o700, 0o600, 0o640, 0o770, 0o777), fc.nat(0o777));
const entry = fc.record({
  uid,
  gid,
  mode,
  isDirectory: fc.boolean(),
  parent: fc.nat(),
  acl: fc.option(uid, { freq: 2 }),
});
const container = fc.record({ uid, gid, writes: fc.nat(3).map(Boolean) });
const pod = fc.record({
  fsGroup: fc.constantFrom(2000, 2000, 3000, undefined),
  supplementalGroups: fc.subarray([50, 3000]),
  containers: fc.array(container, { minLength: 1, maxLength: 2 }),
});

function build(top: string, entries): string[] {
  const [paths, directories] = [[], []];
  for (const [at, { uid, gid, mode, isDirectory, parent, acl }] of entries.entries()) {
    const path = at === 0 ? "." : `${directories[parent % directories.length]}/e${at}`;
    if (at > 0 && isDirectory) mkdirSync(`${top}/${path}`);
    if (at === 0 || isDirectory) directories.push(path);
    else writeFileSync(`${top}/${path}`, "");
    chownSync(`${top}/${path}`, uid, gid);
    chmodSync(`${top}/${path}`, mode);
    if (acl !== null && parent % 4 === 0) run("setfacl", "-m", `u:${acl}:rw`, `${top}/${path}`);
    paths.push(path);
  }
  return paths;
}

/** Words such as "w ./e1", for all that the user may do. */
function rightsOf({ uid, gid }, { fsGroup, supplementalGroups }, top: string, paths: string[]): Set<string> {
  const groups = [gid, fsGroup ?? gid, ...supplementalGroups];
  const script =
    'for path; do for may in r w x; do if [ -$may "$0/$path" ]; then echo "$may $path"; fi; done; done';
  return new Set(
    run(
      "setpriv",
      `--reuid=${uid}`,
      `--regid=${gid}`,
      `--groups=${groups}`,
      "sh",
      "-c",
      script,
      top,
      ...paths,
    ).split("\n"),
  );
}

describeWith([root, program("setpriv", "setfacl", "getfattr")], "modes: needed, judged by the kernel", () => {
  const scratch = useScratch();

  it("takes no access from a pod, changes nothing usable, and opens the rest", async () => {
    const rig = await startRig(scratch(), { policy: "always" });
    const seen = { changed: 0, usable: 0, promised: 0, besideOthers: 0 };
    const trees = fc.array(entry, { minLength: 10, maxLength: 25 });
    const property = fc.asyncProperty(
      trees,
      fc.array(pod, { minLength: 1, maxLength: 3 }),
      async (entries, pods) => {
        const claim = rig.claim();
        const paths = build(claim.path, entries);
        const started = [];
        for (const [at, { fsGroup, supplementalGroups, containers }] of pods.entries()) {
          const running = pods.slice(0, at + 1);
          const allRights = () =>
            running.map((each) => each.containers.map((user) => rightsOf(user, each, claim.path, paths)));
          const [before, had] = [snapshot(claim.path), allRights()];
          const specs = containers.map(({ uid, gid, writes }, index) => ({
            name: `c${index}`,
            securityContext: { runAsUser: uid, runAsGroup: gid },
            volumeMounts: [{ name: claim.entry.name, readOnly: !writes }],
          }));
          const securityContext = { fsGroup, supplementalGroups };
          started.push(
            await rig
              .pod([claim], { securityContext, containers: specs })
              .start(specs.map(({ name }) => name)),
          );
          const [after, has] = [snapshot(claim.path), allRights()];

          const lost = had
            .flat()
            .flatMap((rights, user) => [...rights].filter((right) => !has.flat()[user].has(right)));
          expect(lost, "access that was lost").toEqual([]);

          const writers = containers.flatMap(({ writes }, index) => (writes ? index : []));
          const uids = containers.map((user) => user.uid);
          const closed = new Set<string>();
          for (const path of paths) {
            const [old, now] = [before, after].map((tree) => tree.get(path.replace("./", "")));
            const canUse = (rights: Set<string>[]) =>
              writers.every((user) =>
                [...(old.type === "d" ? "rwx" : "rw")].every((may) => rights[user].has(`${may} ${path}`)),
              );
            const isChanged = old.gid !== now.gid || old.mode !== now.mode;
            const isOwn = old.uid !== 0 && writers.some((user) => uids[user] === old.uid);
            const isOpenRoot = path === "." && (old.mode & 7) === 7;
            seen.changed += Number(isChanged);
            seen.besideOthers += Number(isChanged && at > 0);
            if ((canUse(had[at]) || isOwn) && !isOpenRoot) {
              expect(isChanged, `${path} was usable, and is changed`).toBe(false);
              seen.usable++;
            }

            // The table's other rows, each of which may also close what lies below.
            const isPrivate = (old.mode & 7) === 0;
            const mayBeRelied =
              isPrivate &&
              (uids.includes(0) || uids.includes(old.uid) || (old.uid === 0 && old.type === "f"));
            const { acl, parent } = entries[paths.indexOf(path)];
            const isExcepted = isOwn || mayBeRelied || (acl !== null && parent % 4 === 0);
            if (at > 0 || fsGroup === undefined || closed.has(path.replace(/\/[^/]*$/, ""))) closed.add(path);
            else if (isExcepted && (mayBeRelied || !canUse(has[at]))) closed.add(path);
            else if (!isExcepted) {
              expect(canUse(has[at]), `${path} is unusable`).toBe(true);
              seen.promised++;
            }
          }
        }
        for (const each of started) await each.remove();
      },
    );
    await fc.assert(property, { seed: 26, numRuns: sized(60, 2000), endOnFailure: true });
    expect(Math.min(...Object.values(seen)), JSON.stringify(seen)).toBeGreaterThan(20);
  });
});
