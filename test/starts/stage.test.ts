// The ID mapping belongs to the volume. In each test the disk has group 2000, and a pod runs mapped to 3000.
import { readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { type Node, startNode } from "../promise/node.ts";
import { mountDisk, mountTmpfs } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { markOf, notPreparedFor } from "../support/oracle.ts";
import { run, shell } from "../support/run.ts";
import { asPod, fillUp, isMapped, jobsAt, mountsAt, prepareAsKubelet } from "./setup.ts";

const types = ["xfs", "ext4", "btrfs"] as const;
const app = { user: 1000, fsGroup: 3000, policy: "OnRootMismatch" } as const;

describeWith(
  [...types.map(disk), program("getfattr", "chattr", "setpriv", "setfacl", "openssl")],
  "a mapping at the stage",
  () => {
    const scratch = useScratch();
    let xfs: string;
    let node: Node;
    beforeAll(async () => {
      xfs = mountDisk(scratch(), "xfs");
      node = await startNode(scratch(), { idmap: "group" });
    });

    function volume(root = scratch().dir(xfs)) {
      shell(root, "mkdir -m 700 data; echo text > data/file; chmod 600 data/file; chown -R 999 data");
      prepareAsKubelet(root, 2000);
      return root;
    }

    async function running(root, spec = {}, on = node) {
      const pod = on.schedule(root, { ...app, ...spec });
      await pod.start();
      await on.untilIdle();
      return pod;
    }

    const appends = ({ target }, group = 3000) =>
      asPod(1000, group, target, "echo more >> data/file; head -1 data/file");

    it.each(types)("is inherited by the target on %s, and goes with the stage", async (type) => {
      const root = volume(mountDisk(scratch(), type));
      const pod = await running(root);
      expect([pod.stage, pod.target].map((path) => [mountsAt(path).length, isMapped(path)])).toEqual([
        [1, true],
        [1, true],
      ]);
      expect([appends(pod), notPreparedFor(root, 2000), markOf(root)]).toEqual(["text\n", [], undefined]);
      expect(await pod.event("VolumePrepared")).toContain("group 2000 shows as 3000");
      await pod.stop();
      expect(readFileSync("/proc/self/mountinfo", "utf8")).not.toContain(node.rig.home);
    });

    it("serves both pods when kubelet walks for a second one while volready is away", async () => {
      const root = volume();
      const first = await running(root);
      await node.rig.daemon.kill("SIGTERM");
      const second = node.schedule(root, { ...app, policy: "Always" });
      await second.startWithoutVolready();
      await node.rig.restart();
      const third = await running(root, { policy: "Always" });
      expect([first, second, third].map((pod) => appends(pod))).toEqual(["text\n", "text\n", "text\n"]);
      expect(notPreparedFor(root, 2000)).toEqual([]);
    });

    it("serves both pods when the second is walked for leftovers", async () => {
      const root = volume();
      shell(root, "touch frozen; chattr +i frozen");
      const first = await running(root);
      expect(markOf(root)).toContain("leftovers");
      run("chattr", "-i", join(root, "frozen"));
      const second = await running(root);
      expect([appends(first), appends(second), notPreparedFor(root, 2000)]).toEqual(["text\n", "text\n", []]);
    });

    it("serves a second pod, and a later one with no group, when the state directory is full", async () => {
      const stateDir = mountTmpfs(scratch(), undefined, "size=256k");
      const cramped = await startNode(scratch(), { idmap: "group" }, { stateDir });
      const root = volume();
      const first = await running(root, {}, cramped);
      fillUp(stateDir);
      const second = await running(root, { policy: "Always" }, cramped);
      expect([appends(first), appends(second), notPreparedFor(root, 2000)]).toEqual(["text\n", "text\n", []]);
      for (const pod of [first, second]) await pod.stop();
      fillUp(stateDir);
      expect(appends(await running(root, { fsGroup: undefined }, cramped))).toBe("text\n");
    });

    it.each([
      ["a read-only pod", { readOnly: true }],
      ["a pod with no fsGroup", { fsGroup: undefined }],
    ])("lets %s read, beside the mapped pod and after it", async (_, spec) => {
      const root = volume();
      const reads = ({ target }) => asPod(1002, 3000, target, "cat data/file");
      const first = await running(root);
      const beside = await running(root, spec);
      expect(reads(beside)).toBe("text\n");
      for (const pod of [first, beside]) await pod.stop();
      expect(mountsAt(first.stage)).toEqual([]);
      expect([reads(await running(root, spec)), statSync(root).gid]).toEqual(["text\n", 2000]);
    });

    it("gives a pod of another group a mapping of its own, so that neither is locked out", async () => {
      const root = volume();
      const first = await running(root);
      const other = await running(root, { fsGroup: 4000 });
      const original = await running(root, { fsGroup: 2000 });
      expect([appends(first), appends(other, 4000), appends(original, 2000)]).toEqual([
        "text\n",
        "text\n",
        "text\n",
      ]);
      expect(notPreparedFor(root, 2000)).toEqual([]);
    });

    it("is not made where the root's ACL names a group, so the pod writes by that entry", async () => {
      const root = volume();
      shell(root, "setfacl -m g:3000:rwx . data");
      const pod = await running(root);
      expect(await jobsAt(node.rig, pod.target)).toMatchObject([{ whyNotFaster: "named-acl" }]);
      expect([isMapped(pod.target), appends(pod)]).toEqual([false, "text\n"]);
    });

    it.each([
      ["has not been mounted", () => {}],
      ["was mounted while volready was away", (pod) => pod.publishDirectly()],
    ])(
      "keeps a pod with hostUsers: false waiting, by name, and stages anew for it: its target %s",
      async (_, before) => {
        const root = volume();
        const first = await running(root);
        const confined = node.schedule(root, { ...app, hostUsers: false });
        await before(confined);
        expect(await confined.publish()).toMatchObject({
          code: "ABORTED",
          details: expect.stringContaining(first.name),
        });
        expect([mountsAt(confined.target), appends(first)]).toEqual([[], "text\n"]);

        await first.stop();
        await confined.start();
        expect([isMapped(confined.target), appends(confined), notPreparedFor(root, 3000)]).toEqual([
          false,
          "text\n",
          [],
        ]);
      },
    );

    it("of owners stays when only the fsGroup goes back to the one on disk", async () => {
      const root = volume();
      shell(root, "chown -R 999 data");
      const swapping = await startNode(scratch(), { idmap: "group-and-owner" });
      const swapped = await running(root, {}, swapping);
      asPod(1000, 3000, swapped.target, "mkdir -m 700 db");
      await swapped.stop();
      const back = await running(root, { fsGroup: 2000 }, swapping);
      expect(asPod(1000, 2000, back.target, "touch db/table; stat -c %u:%g db")).toBe("1000:2000\n");
    });

    it("of owners spares no file from a later walk once idmap is off", async () => {
      const root = volume();
      const swapping = await startNode(scratch(), { idmap: "group-and-owner" });
      const swapped = await running(root, {}, swapping);
      asPod(1000, 3000, swapped.target, "chmod 600 data/file");
      await swapped.stop();
      const plain = await startNode(scratch());
      const pod = await running(root, { user: 999, policy: "Always" }, plain);
      expect([isMapped(pod.target), notPreparedFor(root, 3000)]).toEqual([false, []]);
    });
  },
);
