import { statSync } from "node:fs";
import { beforeAll, describe, expect, it } from "vitest";
import { type Rig, startRig } from "../csi/rig.ts";
import { type ApiServer, startApiServer } from "../kubernetes/api-server.ts";
import { runCli } from "../support/cli.ts";
import { startDaemon } from "../support/daemon.ts";
import { mountFuse } from "../support/fuse.ts";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, fuse, program, useScratch } from "../support/needs.ts";
import { du, markOf, notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { shell, until } from "../support/run.ts";
import { asPod, endedJobAt, isMapped, jobsAt, modeOf, mountsAt, prepareAsKubelet } from "./setup.ts";

const types = ["xfs", "ext4", "btrfs"] as const;

describeWith(
  [...types.map(disk), fuse, program("getfattr", "chattr", "setpriv", "setfacl", "openssl")],
  "changing the group without a walk",
  () => {
    const scratch = useScratch();
    const disks = {};
    let rig: Rig;
    let api: ApiServer;

    beforeAll(async () => {
      for (const type of types) disks[type] = mountDisk(scratch(), type);
      api = await startApiServer(scratch());
      const kubernetes = { kubeconfig: api.kubeconfig(), nodeName: "node-one" };
      rig = await startRig(scratch(), { policy: "pod", idmap: "group-and-owner" }, { kubernetes });
    });

    function tree(script = ":", parent = disks.xfs) {
      const root = scratch().dir(parent);
      shell(root, "mkdir data; echo text > data/file");
      prepareAsKubelet(root, 2000);
      shell(root, script);
      return root;
    }

    /** Starts a pod, and waits for any sweep. */
    async function start(
      root,
      group = 3000,
      { policy = "OnRootMismatch", runAsUser = undefined, ...spec } = {},
    ) {
      const { uid } = api.addPod({
        ...spec,
        securityContext: { fsGroupChangePolicy: policy, runAsUser },
        volumes: [{ name: "pv", csi: { driver: "test" } }],
        containers: [{ name: "main", volumeMounts: [{ name: "pv", mountPath: "/pv" }] }],
      });
      const volume = rig.volume(root, { group: `${group}`, podUid: uid });
      expect(await volume.publish()).toMatchObject({ code: "OK" });
      return { ...volume, job: await endedJobAt(rig, volume.target) };
    }

    it.each(types)("swaps the groups on %s, so that the old pod and the new one both write", async (type) => {
      const root = tree(":", disks[type]);
      const old = await start(root, 2000);
      const { target, job, unpublish } = await start(root);
      expect(job).toMatchObject({
        strategy: "mapped",
        changed: 0,
        mapping: { group: { onDisk: 2000, shown: 3000 } },
      });
      expect([mountsAt(target).length, isMapped(target)]).toEqual([1, true]);
      expect([notPreparedFor(target, 3000), notPreparedFor(root, 2000)]).toEqual([[], []]);

      asPod(1001, 3000, target, "umask 2; echo new >> data/file; touch data/made");
      expect(asPod(1000, 2000, old.target, "echo old >> data/made; cat data/file")).toBe("text\nnew\n");
      expect(await rig.metric("volready_csi_lockouts_total")).toBe(0);
      expect((await unpublish()).code).toBe("OK");
      expect(mountsAt(target)).toEqual([]);
    });

    it("keeps check and usage right through the mapped mount", async () => {
      const root = tree();
      const { target } = await start(root);
      expect((await runCli(["check", target, "--group", 3000, "--json"])).json.differing).toBe(0);
      expect((await runCli(["usage", target, "--json"])).json).toMatchObject(du(root));
    });

    it.each(["OnRootMismatch", "Always"])(
      "sweeps the first start under %s, as kubelet would have walked",
      async (policy) => {
        const root = tree("chmod 600 data/file; touch -d yesterday data/file; sleep 0.1");
        const { job } = await start(root, 3000, { policy });
        expect(job).toMatchObject({ strategy: "mapped", state: "done", sweep: { mended: 0 } });
        expect([modeOf(root, "data/file"), markOf(root)]).toEqual(["660", undefined]);
      },
    );

    it("walks nothing at later starts or a repeated publish, and widens only under Always", async () => {
      const root = tree();
      await (await start(root)).unpublish();
      shell(root, "chmod 600 data/file");
      const before = snapshot(root);
      const later = await start(root);
      expect(later.job).toMatchObject({ strategy: "mapped", state: "skipped", scanned: 1 });
      const mounted = mountsAt(later.target);
      expect((await later.publish()).code).toBe("OK");
      expect([mountsAt(later.target), touchedBetween(before, snapshot(root))]).toEqual([mounted, []]);

      await start(root, 3000, { policy: "Always" });
      expect(modeOf(root, "data/file")).toBe("660");
    });

    it("gives the first group what the mapped pod made private, as kubelet would", async () => {
      const root = tree();
      const mapped = await start(root);
      asPod(1001, 3000, mapped.target, "umask 77; echo secret > data/private; sleep 0.1");
      await mapped.unpublish();
      const { target } = await start(root, 2000, { runAsUser: 1000 });
      expect(asPod(1000, 2000, target, "cat data/private")).toBe("secret\n");
      expect((await start(root, 2000)).job.state).toBe("skipped");
    });

    it("serves a private directory to its new user with no change", async () => {
      const root = tree("chown -R 999 data; chmod 00700 data; chmod 600 data/file; sleep 0.1");
      const { target, job } = await start(root, 3000, { runAsUser: 1001 });
      expect(job).toMatchObject({ changed: 0, mapping: { owner: { onDisk: 999, shown: 1001 } } });
      expect(asPod(1001, 3000, target, "stat -c %a:%u data; cat data/file")).toBe("700:1001\ntext\n");
    });

    it.each([
      ["two users share the tree", "chown 998 data; chown 999 data/file", 1001],
      ["root owns it all", ":", 1001],
      ["the pod runs as root", "chown -R 999 data", 0],
    ])("swaps only the group when %s", async (_, script, runAsUser) => {
      const { job } = await start(tree(script), 3000, { runAsUser });
      expect(job.mapping).toEqual({ group: { onDisk: 2000, shown: 3000 } });
    });

    describe("walks", () => {
      it.each([
        ["id-zero", "chgrp -R 0 .", 3000, {}],
        ["id-zero", ":", 0, {}],
        ["user-namespace", ":", 3000, { hostUsers: false }],
        ["named-acl", "setfacl -m g:3000:rwx .", 3000, {}],
        ["root-unprepared", "chmod g-s .", 3000, {}],
        ["interrupted", "setfattr -n trusted.volready.pending -v v1:ownership,group .", 3000, {}],
      ])("for the reason %s (%s, group %i)", async (whyNotFaster, script, group, spec) => {
        const root = tree(script);
        const { target, job } = await start(root, group, spec);
        expect(job).toMatchObject({ strategy: "walked", whyNotFaster });
        expect([isMapped(target), notPreparedFor(root, group)]).toEqual([false, []]);
      });

      it("a filesystem that cannot be mapped, and leaves no note on it", async () => {
        const mount = await mountFuse(scratch(), { backing: tree() });
        const { target, job } = await start(mount.path);
        expect(job).toMatchObject({ state: "done", strategy: "walked", whyNotFaster: "mapping-failed" });
        expect([mountsAt(target).length, notPreparedFor(mount.backing, 3000)]).toEqual([1, []]);
        expect(shell(mount.backing, "getfattr -m ^trusted .")).toBe("");
      });

      it.each([
        ["lacks a capability", ["setpriv", "--bounding-set=-setgid"], /cannot be mapped/],
        [
          "has a mount namespace of its own",
          ["unshare", "--mount", "--propagation", "slave"],
          /would not reach kubelet/,
        ],
      ])("and says so at the start, where the daemon %s", async (_, wrapper, cause) => {
        const own = await startRig(scratch(), { idmap: "group" });
        await own.daemon.kill("SIGTERM");
        shell(own.home, "mkdir pods; mount -t tmpfs pods pods; mount --make-shared pods");
        const daemon = await startDaemon(own.config, { home: own.daemon.home, wrapper });
        scratch().defer(() => daemon.stop());
        const line = await until("it is logged", () =>
          daemon.logs().find(({ msg }) => msg.startsWith("idmap is set")),
        );
        expect(line.cause).toMatch(cause);
        const { json } = await runCli(["doctor", "--config", daemon.configFile, "--json"]);
        expect(json.checks.find(({ name }) => name === "idmap")).toMatchObject({
          status: "warn",
          detail: expect.stringMatching(cause),
        });

        const root = tree();
        const volume = own.volume(root, { group: "3000" });
        expect((await volume.publish()).code).toBe("OK");
        const jobs = async () => (await daemon.call("GET", "/v1/jobs")).body.jobs;
        expect(await jobsAt({ jobs }, volume.target)).toMatchObject([{ whyNotFaster: "idmap-unavailable" }]);
        expect(statSync(root).gid).toBe(3000);
      });
    });
  },
);
