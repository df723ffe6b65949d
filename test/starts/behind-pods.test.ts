// What a walk does behind a running pod, and how pods share one volume's worker.
import { readdirSync, statSync } from "node:fs";
import { beforeAll, expect, it } from "vitest";
import { type Node, startNode } from "../promise/node.ts";
import { labelA } from "../support/engine.ts";
import { mountTmpfs } from "../support/mounts.ts";
import { describeWith, fuse, program, useScratch } from "../support/needs.ts";
import { markOf, notPreparedFor } from "../support/oracle.ts";
import { shell } from "../support/run.ts";
import { asPod, fillUp, jobsAt, modeOf, stalledTree } from "./setup.ts";

const app = { user: 1000, fsGroup: 2000 };
const headStart = { backgroundAfterSeconds: 0.5 };

describeWith([fuse, program("getfattr", "setpriv", "openssl")], "behind a running pod", () => {
  const scratch = useScratch();
  let node: Node;
  beforeAll(async () => {
    node = await startNode(scratch(), headStart);
  });

  /** Starts a pod ahead of its walk, lets `act` happen, and then lets the sweep end. */
  async function sweep(script: string, act: (backing: string) => void) {
    const mount = await stalledTree(scratch(), script);
    const pod = node.schedule(mount.path, app);
    await pod.start();
    expect(await jobsAt(node.rig, pod.target)).toMatchObject([{ step: "sweeping" }]);
    act(mount.backing);
    await mount.clear();
    return { root: mount.backing, event: await pod.event("VolumeSwept") };
  }

  it.each([
    ["by default", {}],
    ["with fast starts", { ...headStart, idmap: "group" }],
  ])(
    "a database's directory stays private when a restarted kubelet publishes again, %s",
    async (_, proxy) => {
      const own = await startNode(scratch(), proxy);
      const root = scratch().dir();
      const pod = own.schedule(root, app);
      await pod.start();
      asPod(1000, 2000, pod.target, "umask 77; mkdir pgdata; touch pgdata/table");
      shell(root, "touch restored; chmod 600 restored");
      for (const between of [() => {}, () => own.rig.restart()]) {
        await between();
        await pod.start();
        await own.untilIdle();
        expect(["pgdata", "pgdata/table", "restored"].map((name) => modeOf(root, name))).toEqual([
          "2700",
          "600",
          "660",
        ]);
      }
    },
  );

  it("a directory keeps the group that the pod gave it", async () => {
    const { root, event } = await sweep("mkdir far/mail; chown 1000 far/mail", (backing) =>
      asPod(1000, 2000, backing, "chgrp 1000 far/mail"),
    );
    expect(statSync(`${root}/far/mail`).gid).toBe(1000);
    expect(event).toContain("1 of them");
  });

  it("a key that the pod found private stays so, and gets only the group", async () => {
    const { root } = await sweep("touch far/key; chown 1000:7 far/key; chmod 400 far/key", () => {});
    expect(shell(root, "stat -c %a:%g far/key")).toBe("400:2000\n");
  });

  it("another user's entries get their mode, though the runtime has relabelled them and the pod has moved them", async () => {
    const { root } = await sweep(
      "mkdir far/sub; chmod 2755 far/sub; chmod 600 far/{old,new}; chown -R 1001 far",
      (backing) => {
        shell(backing, `setfattr -n security.selinux -v ${labelA} far/*`);
        asPod(1000, 2000, backing, "mv far/new far/renamed");
      },
    );
    expect(notPreparedFor(root, 2000)).toEqual([]);
  });

  it.each([
    [
      "gets group write if the runtime has relabelled it",
      `setfattr -n security.selinux -v ${labelA}`,
      ["664", "2775"],
    ],
    ["stays as the pod has set it if it has no label", "chmod g-w", ["644", "755"]],
  ])("that names no user, an old file %s", async (_, deed, modes) => {
    const root = scratch().dir();
    shell(
      root,
      "touch file key; mkdir -m 755 dir; chmod 644 file; chmod 600 key; chown 7 *; chgrp -R 2000 .; chmod 2775 .; sleep 0.05",
    );
    const owed = `v3:ownership=sweep,group=sweep@${Date.now()};group=2000`;
    shell(
      root,
      `sleep 0.05; ${deed} file dir; touch key; setfattr -n trusted.volready.pending -v '${owed}' .`,
    );
    await node.schedule(root, { fsGroup: 2000, policy: "OnRootMismatch" }).start();
    await node.untilIdle();
    expect(["file", "dir", "key"].map((name) => modeOf(root, name))).toEqual([...modes, "600"]);
    expect(markOf(root)).toBeUndefined();
  });

  it("a sweep that is taken up later spares what a pod of another user has made meanwhile", async () => {
    const root = scratch().dir();
    shell(root, "touch old; chmod 600 old; chown 1001 old; chgrp -R 2000 .; chmod 2775 .; sleep 0.05");
    const owed = `v3:ownership=sweep,group=sweep@${Date.now()};users=1000;group=2000`;
    shell(root, `sleep 0.05; setfattr -n trusted.volready.pending -v '${owed}' .`);
    asPod(1001, 2000, root, "mkdir -m 700 db; sleep 0.05");
    await node.schedule(root, { ...app, policy: "OnRootMismatch" }).start();
    await node.untilIdle();
    expect([modeOf(root, "old"), modeOf(root, "db")]).toEqual(["660", "2700"]);
  });

  it("private files of the user's primary group do not hold the pod", async () => {
    const { root } = await sweep(
      "mkdir -m 700 db; touch db/table; chmod 00700 db; chmod 600 db/table; chown -R 1000:1000 db",
      () => {},
    );
    expect(shell(root, "stat -c %g db db/table")).toBe("2000\n2000\n");
  });

  it("ten replicas share one head start and one walk", async () => {
    const shared = await startNode(scratch(), { backgroundAfterSeconds: 2, idmap: "group" });
    const mount = await stalledTree(scratch(), "chmod 600 far/old");
    const pods = Array.from({ length: 10 }, () => shared.schedule(mount.path, app));
    await Promise.all(pods.map((pod) => pod.start()));
    expect((await shared.rig.jobs()).filter(({ kind }) => kind === "prepare")).toMatchObject([
      { step: "sweeping" },
    ]);
    await mount.clear();
    await shared.untilIdle();
    expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
  });

  it("sweeps that fill limits.walks do not hold a small pod", async () => {
    const narrow = await startNode(scratch(), headStart, { limits: { walks: 1 } });
    const mount = await stalledTree(scratch());
    await narrow.schedule(mount.path, app).start();
    const small = scratch().dir();
    shell(small, "touch {1..10}");
    expect((await narrow.schedule(small, app).publish(20_000)).code).toBe("OK");
    expect([notPreparedFor(small, 2000), markOf(mount.backing)]).toEqual([
      [],
      expect.stringContaining("sweep"),
    ]);
    await mount.clear();
  });

  it("the pod waits for its walk if a full state directory cannot record the sweep", async () => {
    const stateDir = mountTmpfs(scratch(), undefined, "size=256k");
    const cramped = await startNode(scratch(), headStart, { stateDir });
    const mount = await stalledTree(scratch(), "chmod 600 far/old");
    fillUp(stateDir);
    const pod = cramped.schedule(mount.path, app);
    expect((await pod.publish(5000)).code).toBe("ABORTED");
    await mount.clear();
    await pod.start();
    expect(notPreparedFor(mount.backing, 2000)).toEqual([]);
    expect(readdirSync(stateDir, { recursive: true }).filter((name) => name.endsWith(".new"))).toEqual([]);
  });
});
