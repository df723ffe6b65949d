// A volume's record against what is really mounted: calls that pass the daemon by, restarts, and lost mounts.
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { beforeAll, expect, it } from "vitest";
import { startRig } from "../csi/rig.ts";
import { type Node, startNode } from "../promise/node.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { markOf, notPreparedFor } from "../support/oracle.ts";
import { run, shell, until } from "../support/run.ts";
import { asPod, isMapped, jobsAt, modeOf, mountsAt, prepareAsKubelet, stalledTree } from "./setup.ts";

const app = { user: 1000, fsGroup: 3000, policy: "OnRootMismatch" } as const;

describeWith(
  [disk("xfs"), fuse, program("getfattr", "chattr", "setpriv", "openssl")],
  "a volume's record",
  () => {
    const scratch = useScratch();
    let xfs: string;
    let node: Node;
    beforeAll(async () => {
      xfs = mountDisk(scratch(), "xfs");
      node = await startNode(scratch(), { idmap: "group" });
    });

    function volume() {
      const root = scratch().dir(xfs);
      shell(root, "echo text > file");
      prepareAsKubelet(root, 2000);
      return root;
    }

    async function running(on: Node, root: string, spec = {}) {
      const pod = on.schedule(root, { ...app, ...spec });
      await pod.start();
      await on.untilIdle();
      return pod;
    }

    const recordsOf = ({ rig }: Node) => {
      const directory = join(rig.daemon.stateDir, "records");
      return readdirSync(directory)
        .filter((name) => name.endsWith(".json"))
        .map((name) => join(directory, name));
    };
    const stored = (on: Node) => recordsOf(on).map((file) => readFileSync(file, "utf8"));

    it("drops a pod whose unpublish went straight to the driver, so that the next pod does not wait for it", async () => {
      const root = volume();
      const first = await running(node, root);
      await node.rig.driver.handlers.unpublish({ path: first.target });
      const confined = node.schedule(root, { ...app, hostUsers: false });
      expect((await confined.publish()).code).toBe("OK");
      expect([isMapped(confined.target), stored(node).join().includes(first.target)]).toEqual([false, false]);
    });

    it("goes by itself once its target and its stage have gone unseen", async () => {
      const own = await startNode(scratch(), { idmap: "group" });
      const root = volume();
      const pod = await running(own, root);
      expect(recordsOf(own)).toHaveLength(1);
      await own.rig.driver.handlers.unpublish({ path: pod.target });
      await own.rig.driver.handlers.unstage({ volumeId: root, path: pod.stage });
      await until("the record has gone", () => recordsOf(own).length === 0);
    });

    it("leaves nothing mounted after an unstage that follows an abandoned stage and publish", async () => {
      const root = volume();
      node.api.fault = () => 0;
      node.api.dropWatches();
      const pod = node.schedule(root, app);
      expect((await pod.publish(500)).code).not.toBe("OK");
      await pod.stop();
      node.api.fault = () => undefined;
      await running(node, volume());
      expect([mountsAt(pod.stage), mountsAt(pod.target)]).toEqual([[], []]);
    });

    it("leaves the stage alone if allowedPaths refuses the publish", async () => {
      const strict = await startNode(scratch(), { idmap: "group" }, { allowedPaths: [] });
      const root = volume();
      const pod = strict.schedule(root, app);
      expect((await pod.publish()).details).toContain("allowedPaths");
      expect([mountsAt(pod.stage).length, isMapped(pod.stage), shell(root, "getfattr -m trusted .")]).toEqual(
        [1, false, ""],
      );
    });

    it("has the log and the pod's job name a mapping that failed", async () => {
      const root = volume();
      run("chattr", "+a", root);
      scratch().defer(() => run("chattr", "-a", root));
      const pod = await running(node, root);
      const failure = expect.stringMatching(/mapping could not be changed.*(EPERM|not permitted)/);
      expect((await jobsAt(node.rig, pod.target))[0].warnings).toContainEqual(failure);
      expect(node.rig.daemon.logs().map(({ msg }) => msg)).toContainEqual(failure);
    });

    it("takes up a sweep over leftovers after a restart", async () => {
      const mount = await stalledTree(scratch());
      await mount.clear();
      const rig = await startRig(scratch(), { backgroundAfterSeconds: 0 });
      shell(mount.backing, "chgrp 0 . far/old; chmod 644 far/old");
      await mount.inject({ ops: ["chown", "chmod"], error: "EPERM", path: "far/old" });
      const first = rig.volume(mount.path);
      expect([(await first.publish()).code, (await first.unpublish()).code]).toEqual(["OK", "OK"]);
      await mount.clear();

      await mount.inject({ ops: ["chown", "chmod"], error: "hang", path: "far/old" });
      expect((await rig.volume(mount.path).publish()).code).toBe("OK");
      await mount.untilHanging();
      await mount.inject({ ops: ["chown", "chmod"], error: "EPERM", path: "far/old" });
      await Promise.all([rig.daemon.kill("SIGKILL"), mount.clear()]);
      shell(mount.backing, "chgrp 0 far/old; chmod 644 far/old");
      expect(markOf(mount.backing)).toContain("leftovers");
      await rig.restart();
      await until("the sweep has ended", () => markOf(mount.backing) === undefined);
      expect([notPreparedFor(mount.backing, 2000), modeOf(mount.backing, "far/old")]).toEqual([[], "664"]);
    });

    it("has the view set on a mount below the staging path", async () => {
      const ceph = await startNode(scratch(), { idmap: "group" }, {}, "stages below the path");
      const root = volume();
      const pod = await running(ceph, root);
      expect([isMapped(pod.stage), isMapped(pod.target), notPreparedFor(root, 2000)]).toEqual([
        true,
        true,
        [],
      ]);
      await pod.stop();
      expect(mountsAt(pod.stage)).toEqual([]);
    });

    it("has the view set at the target if the driver declares staging but mounts only there", async () => {
      const trident = await startNode(
        scratch(),
        { idmap: "group" },
        {},
        "declares staging but mounts at the target",
      );
      const root = volume();
      const pod = trident.schedule(root, app);
      trident.api.objects.get("/api/v1/persistentvolumes/pv0").spec.accessModes = ["ReadWriteOncePod"];
      await pod.start();
      expect([
        isMapped(pod.target),
        asPod(1000, 3000, pod.target, "echo more >> file; head -1 file"),
      ]).toEqual([true, "text\n"]);
    });

    it("has a lost stage mounted again with the secrets of the publish, and stores none", async () => {
      const longhorn = await startNode(scratch(), { idmap: "group" }, {}, "needs secrets to stage");
      const root = volume();
      const first = await running(longhorn, root);
      const next = longhorn.schedule(root, app);
      await longhorn.rig.call("unpublish", { volumeId: root, path: first.target });
      // This is what a daemon leaves if it is killed while it changes the stage's context, which needs SELinux.
      await longhorn.rig.daemon.kill("SIGKILL");
      const [file] = recordsOf(longhorn);
      const record = JSON.parse(readFileSync(file, "utf8"));
      writeFileSync(file, JSON.stringify({ ...record, stage: { ...record.stage, isRemounting: true } }));
      run("umount", first.stage);
      rmSync(first.stage, { recursive: true });
      writeFileSync(first.stage, "");
      await longhorn.rig.restart();

      mkdirSync(dirname(next.target), { recursive: true });
      const secrets = longhorn.profile.stageSecrets;
      expect(
        (await longhorn.rig.call("publish", { ...next.requestWith("publish", 3000), secrets })).code,
      ).toBe("OK");
      expect(asPod(1000, 3000, next.target, "cat file")).toBe("text\n");
      expect(stored(longhorn).join() + longhorn.rig.daemon.stderr()).not.toContain(secrets.passphrase);
    });
  },
);
