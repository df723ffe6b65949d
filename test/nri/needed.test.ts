// `modes: needed`, and the table of docs/modes.md, through the real daemon.
import { statSync } from "node:fs";
import { beforeAll, describe, expect, it } from "vitest";
import { asPod, modeOf } from "../starts/setup.ts";
import { mountFuse } from "../support/fuse.ts";
import { modesTable, shownEntry } from "../support/modes-table.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { snapshot, touchedBetween } from "../support/oracle.ts";
import { shell, until } from "../support/run.ts";
import { fillTree } from "../support/trees.ts";
import { type Rig, startRig } from "./rig.ts";

const rows = modesTable.filter(({ situation }) => !situation);

describeWith([fuse, program("getfattr", "setfacl", "setpriv")], "what an entry gets", () => {
  const scratch = useScratch();
  let rig: Rig;
  beforeAll(async () => {
    rig = await startRig(scratch(), { allowAttributes: ["modes", "policy", "limit"] });
  });

  function claimWith(script: string, annotations = {}) {
    const claim = rig.claim({}, annotations);
    shell(claim.path, `chmod 755 .; ${script}`);
    return claim;
  }
  const as = (runAsUser: number | undefined, fsGroup?: number) => ({
    securityContext: { runAsUser, fsGroup },
  });
  const containerOf = (claim, name: string, more = {}, mount = {}) => ({
    name,
    volumeMounts: [{ name: claim.entry.name, ...mount }],
    ...more,
  });
  const walksOf = async ({ path }) =>
    (await rig.daemon.call("GET", "/v1/jobs")).body.jobs.filter(
      (job) => job.path === path && job.state !== "skipped",
    );

  it("has a table with every value of modes", () => {
    expect(new Set(rows.map(({ modes }) => modes)).size).toBe(5);
  });

  it.each(rows)(
    "under $modes, one that $rule",
    async ({ modes, rule, users, script, isDirectory, after }) => {
      const claim = claimWith(`${script}; touch control`, { "volready/modes": modes });
      const [own, neighbour] = users.split(", beside ");
      if (neighbour) {
        const [runAsUser, fsGroup] = neighbour.split(":").map(Number);
        const securityContext = { runAsUser, runAsGroup: runAsUser, fsGroup };
        const containers = [containerOf(claim, "main", {}, { readOnly: true })];
        await rig.pod([claim], { securityContext, containers }).start();
      }
      const containers = own
        .split(", ")
        .map((user, at) =>
          containerOf(claim, at === 0 ? "main" : "other", as(user === "unknown" ? undefined : Number(user))),
        );
      await rig.pod([claim], { ...as(undefined, 2000), containers }).start();

      expect(shownEntry(claim.path)).toBe(after);
      expect(statSync(`${claim.path}/control`).gid).toBe(own === "0" ? 0 : 2000);
      if (isDirectory) expect(statSync(`${claim.path}/entry/below`).gid).toBe(rule.endsWith("†") ? 0 : 2000);
    },
  );

  describe("at the root", () => {
    it("leaves the pod's own private root as it is, and walks it only at the first start", async () => {
      const claim = claimWith("touch theirs; chown 1000:1000 .; chmod 700 .");
      await (await rig.pod([claim]).start()).remove();
      expect(shell(claim.path, "stat -c '%g %a' . theirs")).toBe("1000 700\n2000 664\n");
      await rig.daemon.kill("SIGKILL");
      await rig.startDaemon();
      await (await rig.pod([claim]).start()).remove();
      expect(await walksOf(claim)).toEqual([]);

      await rig.pod([claim], as(1001, 2000)).start();
      asPod(1001, 2000, claim.path, "touch new");
    });

    it("gives a root that is open to all the group, for new files to inherit", async () => {
      const claim = claimWith("chmod 777 .");
      await rig.pod([claim]).start();
      expect(asPod(1000, 2000, claim.path, "touch new; stat -c '%g %a' . new")).toMatch(/^2000 2777\n2000 /);
    });

    it("changes nothing below root's private root if a container may be root", async () => {
      const claim = claimWith("touch file; chmod 700 .");
      const before = snapshot(claim.path);
      await rig.pod([claim], as(undefined, 2000)).start();
      expect(touchedBetween(before, snapshot(claim.path))).toEqual([]);
    });

    it("walks again a root that a restore has put back as it was", async () => {
      const claim = claimWith(":");
      await (await rig.pod([claim]).start()).remove();
      shell(claim.path, "chgrp 0 .; chmod 00755 .");
      await rig.pod([claim]).start();
      asPod(1000, 2000, claim.path, "touch new");
    });
  });

  describe("with users that only the runtime names", () => {
    it("walks nothing for a pod whose init container and main container are both root", async () => {
      const claim = claimWith("touch file");
      const before = snapshot(claim.path);
      const pod = rig.pod([claim], { ...as(undefined, 2000), initContainers: [containerOf(claim, "init")] });
      pod.users.init = pod.users.main = { uid: 0 };
      await pod.start(["init", "main"]);
      expect([touchedBetween(before, snapshot(claim.path)), await walksOf(claim)]).toEqual([[], []]);
    });

    it("opens another user's files after a root init container, and leaves those of an image's group", async () => {
      const claim = claimWith("install -o 7 -m 640 /dev/null theirs; install -g 50 -m 660 /dev/null shared");
      const pod = rig.pod([claim], { ...as(undefined, 2000), initContainers: [containerOf(claim, "init")] });
      Object.assign(pod.users, { init: { uid: 0 }, main: { uid: 1000, gid: 1000, additionalGids: [50] } });
      shell(claim.path, "chown 7 shared");
      await pod.start(["init", "main"]);
      expect(shell(claim.path, "stat -c '%g %a' theirs shared")).toBe("2000 660\n50 660\n");
    });

    it.each(["needed", "keep-private"])(
      "under %s, lets a pod write that started unseen on a 0755 root",
      async (modes) => {
        const claim = claimWith(":", { "volready/modes": modes });
        await rig.daemon.kill("SIGKILL");
        rig.pod([claim], as(undefined, 2000)).startUnseen();
        await rig.startDaemon();
        await until("it is taken up", () => modeOf(claim.path) === "2775");
        asPod(1000, 2000, claim.path, "touch new");
      },
    );

    it("under keep-private, counts the entries that an unknown user may be unable to use", async () => {
      const claim = claimWith("touch a b; chown 7 a b; chmod 640 a b", { "volready/modes": "keep-private" });
      const pod = await rig.pod([claim], as(undefined, 2000)).start();
      expect(await pod.event("VolumeNotPrepared")).toContain("2 private entries");
    });
  });

  describe("beside a running pod of another group", () => {
    const appsFiles = "mkdir data; touch data/file; chown -R 7:82 .; chmod -R ug+rwX,o= .";
    const appWrites = ({ path }) => asPod(82, 82, path, "echo more >> data/file");

    it("changes nothing for a backup that mounts the claim read-only", async () => {
      const claim = claimWith(appsFiles);
      const before = snapshot(claim.path);
      await rig
        .pod([claim], { ...as(568, 568), containers: [containerOf(claim, "main", {}, { readOnly: true })] })
        .start();
      expect(touchedBetween(before, snapshot(claim.path))).toEqual([]);
    });

    it("keeps that pod's access and says so, and serves the new group once it has gone", async () => {
      const claim = claimWith(`${appsFiles}; chgrp 0 .; chmod 755 .`);
      const app = await rig.pod([claim], as(0, 82)).start();
      const other = await rig.pod([claim], as(568, 568)).start();
      expect(await other.event("VolumeNotPrepared")).toMatch(/another fsGroup.*group 82/);
      appWrites(claim);
      await Promise.all([app.remove(), other.remove()]);
      await rig.pod([claim], as(568, 568)).start();
      asPod(568, 568, claim.path, "echo more >> data/file");
    });

    it("keeps its access when a restarted daemon hears of the other pod first", async () => {
      const claim = claimWith(appsFiles);
      await rig.daemon.kill("SIGKILL");
      const pods = [rig.pod([claim], as(568, 568)), rig.pod([claim], as(82, 82))];
      for (const pod of pods) pod.startUnseen();
      await rig.startDaemon();
      await pods[0].event("VolumeNotPrepared");
      appWrites(claim);
    });
  });

  describe("on slow or unwilling storage", () => {
    async function claimOnFuse(annotations = {}) {
      const mount = await mountFuse(scratch(), { point: scratch().dir(rig.storage), cacheSeconds: 0 });
      shell(mount.backing, "chmod 755 .");
      scratch().defer(() => mount.clear());
      return { mount, claim: rig.claim({ hostPath: { path: mount.path } }, annotations) };
    }

    it.each([
      ["subPath", "new/sub"],
      ["subPathExpr", "$(DIRECTORY)/sub"],
    ])("makes a %s usable that kubelet made after its parent was listed", async (key, value) => {
      const { mount, claim } = await claimOnFuse();
      fillTree(mount.backing, 1, 1);
      await mount.inject({ ops: ["readdir"], error: "hang", path: "d0" });
      const pod = rig.pod([claim], { containers: [containerOf(claim, "main", {}, { [key]: value })] });
      await pod.runSandbox();
      await mount.untilHanging();
      shell(mount.backing, "mkdir -p new/sub");
      await mount.clear();
      await pod.start();
      asPod(1000, 2000, `${mount.backing}/new/sub`, "touch file");
    });

    it.each([
      ["needed", "refuses", "EPERM"],
      ["needed", "ignores", "ignore"],
      ["kubelet", "refuses", "EPERM"],
    ] as const)(
      "under %s, lists and widens nothing where it %s a change of group",
      async (modes, _, error) => {
        const { mount, claim } = await claimOnFuse({ "volready/modes": modes });
        fillTree(mount.backing, 2, 2);
        await mount.inject({ ops: ["chown"], error });
        for (const start of [1, 2]) {
          const pod = await rig.pod([claim]).start();
          expect(await pod.event("VolumeNotPrepared"), `start ${start}`).toMatch(
            /starts anyway.*(refuses|ignores)/,
          );
          expect(pod.events()).toHaveLength(1);
          await pod.remove();
        }
        expect((await mount.stats()).calls.readdir ?? 0).toBe(0);
        expect(shell(mount.backing, "find . -perm /020")).toBe("");
      },
    );

    it.each(["EPERM", "ignore"] as const)(
      "gives up early below the pod's own root, after %s",
      async (error) => {
        const { mount, claim } = await claimOnFuse();
        fillTree(mount.backing, 1, 1000);
        shell(mount.backing, "chown 1000 .");
        await mount.inject({ ops: ["chown"], error, path: "d*" });
        await (await rig.pod([claim]).start()).event("VolumeNotPrepared");
        expect((await mount.stats()).calls.chown).toBeLessThan(400);
        expect(shell(mount.backing, "find . -perm /020")).toBe("");
      },
    );
  });

  it("ignores only the key of a misspelt annotation", async () => {
    const claim = claimWith(":", { "volready/modes": "keep-privat", "volready/limit": "size" });
    const pod = await rig.pod([claim]).start();
    expect(await pod.event("IgnoredSetting")).toMatch(/volready\/modes.*keep-private/);
    expect(statSync(claim.path).gid).toBe(2000);
    expect((await rig.volumes()).map(({ path }) => path)).toContain(claim.path);
  });
});
