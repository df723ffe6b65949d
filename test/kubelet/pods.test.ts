// Real pods under a real kubelet. Tests share one node, and those that leave the daemon alone run side by side.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { KubeConfig, RbacAuthorizationV1Api } from "@kubernetes/client-node";
import { beforeAll, describe, it, vi } from "vitest";
import { parse, stringify } from "yaml";
import { metricValue } from "../support/daemon.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { stress } from "../support/run.ts";
import { nodeName } from "./control-plane.ts";
import { eventually, patienceMs } from "./eventually.ts";
import { guestNeed, hostPrograms, TestNode } from "./node.ts";
import { createClaim, Pod } from "./workloads.ts";

vi.setConfig({ testTimeout: 2 * patienceMs, maxConcurrency: 3 });

/** A pod takes a minute under emulation, so CI leaves out the cases that it also runs without kubelet. */
const itUnderStress = (name, test) => stress && it(name, test);

// Commands of the FUSE filesystem; see test/support/tools/faultfs-weather.h.
const refuseEveryChown = "fault chown 1 0 -1 *";
const hangAfterTwentyChowns = "fault chown -1 20 -1 *";

const everyKindOfEntry = `
  mkdir -m 700 private; mkdir -m 1777 sticky; mkdir -m 555 private/sealed
  for mode in 0 400 644 755 2644 2755 4755 6711; do echo text > file$mode; chown 7:7 file$mode; chmod $mode file$mode; done
  echo text > private/deep; ln private/deep twin; echo text > "odd name"$'\\n\\xff'
  mkfifo -m 600 fifo; mknod -m 600 device c 1 3; ln -s file400 link; ln -s /nowhere dangling`;

describeWith([guestNeed, program(...hostPrograms)], "behind the CSI proxy", () => {
  const scratch = useScratch();
  let node: TestNode;
  beforeAll(async () => {
    node = await TestNode.start(scratch());
    await favourDaemon();
  });

  const shell = async (script) => (await node.guest.output(script)).trim();
  /** On one emulated CPU, kubelet could starve it until it stands aside. */
  const favourDaemon = () => shell("busybox renice -n -10 -p $(cat /run/volready.pid)");
  const makeTree = (name, script) => shell(`mkdir /data/${name}; cd /data/${name}; ${script}`);
  const listing = (name, more = "") => shell(`find /data/${name} -printf '%P %y %m %U:%G${more}\\n' | sort`);
  const jobsOf = async (pod) =>
    JSON.parse(await node.askDaemon("/v1/jobs")).jobs.filter(({ path }) => path.includes(pod.uid));

  /** Serves /data/NAME at /mnt/NAME through FUSE. The function returned sends it a command. */
  async function throughFuse(name, firstCommand) {
    const control = `/run/${name}.control`;
    await shell(`mkdir /mnt/${name}; mkfifo ${control}
      /share/faultfs /data/${name} /mnt/${name} --control <> ${control} > /run/${name}.answers &`);
    const send = async (line) => {
      const answer = await shell(`answers=$(wc -l < /run/${name}.answers); echo '${line}' > ${control}
        until [ $(wc -l < /run/${name}.answers) -gt $answers ]; do sleep 0.5; done; tail -n 1 /run/${name}.answers`);
      return JSON.parse(answer);
    };
    await send(firstCommand);
    return send;
  }

  async function faultyClaim(name, script, command) {
    await makeTree(name, script);
    const send = await throughFuse(name, command);
    await createClaim(node, name, { directory: `/mnt/${name}` });
    return send;
  }

  describe.concurrent("a pod", () => {
    it("starts and writes, on a tree equal to a twin that kubelet prepared", async ({ expect }) => {
      await makeTree("ours", `${everyKindOfEntry}; cp -a . ../theirs`);
      const before = await listing("ours");
      await createClaim(node, "ours");
      await createClaim(node, "theirs", { driver: "direct" });
      const script = "for v in ours theirs; do echo more >> /$v/private/deep && touch /$v/new || exit; done";
      const pod = await Pod.create(node, "twins", { claims: ["ours", "theirs"], script });

      expect(await pod.output()).toBe("exit 0");
      expect(await listing("ours")).toBe(await listing("theirs"));
      expect(await listing("ours")).toContain("file4755 f 4775 7:2000");
      expect(before).toContain("file4755 f 4755 7:7");
      expect(await jobsOf(pod)).toMatchObject([
        { state: "done", changed: 18, path: expect.stringContaining("/ours/") },
      ]);
    });

    itUnderStress(
      "keeps its 0700 database across a restart under OnRootMismatch, but not under Always",
      async ({ expect }) => {
        await makeTree("database", ":");
        await createClaim(node, "database");
        const run = async (name, fsGroupChangePolicy, script) => {
          const pod = await Pod.create(node, name, {
            claims: ["database"],
            security: { fsGroupChangePolicy },
            script,
          });
          const output = await pod.output();
          await pod.delete();
          return { pod, output };
        };
        const mode = "stat -c %a /database/pgdata";
        const first = await run(
          "first",
          "OnRootMismatch",
          `mkdir /database/pgdata; chmod 00700 /database/pgdata; ${mode}`,
        );
        expect(first.output).toBe("700\nexit 0");
        await first.pod.gone();
        const restarted = await run("restarted", "OnRootMismatch", mode);
        expect(restarted.output).toBe("700\nexit 0");
        expect(await jobsOf(restarted.pod)).toMatchObject([{ state: "skipped" }]);
        expect((await run("always", "Always", mode)).output).toBe("2770\nexit 0");
      },
    );

    itUnderStress(
      "has its SELinux level put on the files, and a read-only claim left alone",
      async ({ expect }) => {
        await makeTree("labelled", `${everyKindOfEntry}; cp -a . ../readonly`);
        const before = await listing("readonly", " %C@");
        await createClaim(node, "labelled");
        await createClaim(node, "readonly");
        const security = { seLinuxOptions: { level: "s0:c7,c3" } };
        const claims = ["labelled", "readonly"];
        const pod = await (
          await Pod.create(node, "labelled", { claims, readOnlyClaims: ["readonly"], security })
        ).running();

        const labels = await shell(`cd /data/labelled
        find . -print0 | xargs -0 getfattr -h -n security.selinux | grep -a ^security | uniq -c`);
        expect(labels).toBe('19 security.selinux="system_u:object_r:container_file_t:s0:c3,c7"');
        expect(await jobsOf(pod)).toMatchObject([
          { ownership: { action: "applied" }, label: { action: "applied" } },
        ]);
        expect(await listing("readonly", " %C@")).toBe(before);
      },
    );

    itUnderStress(
      "shares a volume with another, and kubelet reports the volume's own usage",
      async ({ expect }) => {
        await makeTree("common", "head -c 3M /dev/zero > bulk; touch from-left from-right");
        await createClaim(node, "common", { attributes: { "volready/track": "true" } });
        const start = (name, other) =>
          Pod.create(node, name, {
            claims: ["common"],
            script: `echo ${name} >> /common/from-${name}; until grep . /common/from-${other}; do sleep 5; done`,
          });
        const pods = await Promise.all([start("left", "right"), start("right", "left")]);
        expect(await Promise.all(pods.map((pod) => pod.output()))).toEqual(["right\nexit 0", "left\nexit 0"]);

        const bytes = Number.parseInt(await shell("sync; du -sxB1 /data/common"), 10);
        const reported = async () => {
          const metrics = await shell(
            "busybox wget -qO - http://127.0.0.1:10255/metrics | grep ^kubelet_volume_stats",
          );
          return metricValue(metrics, "kubelet_volume_stats_used_bytes", { persistentvolumeclaim: "common" });
        };
        await expect.poll(reported, { interval: 5000, timeout: patienceMs }).toBe(bytes);
        expect(JSON.parse(await node.askDaemon("/v1/volumes")).volumes).toMatchObject([
          { method: "quota", bytes },
        ]);
      },
    );

    itUnderStress(
      "starts with the access that kubelet gives when chown is refused or a file is immutable",
      async ({ expect }) => {
        const files = "mkdir -m 700 dir; touch dir/file frozen";
        const claims = [];
        for (const driver of ["proxied", "direct"]) {
          await makeTree(`frozen-${driver}`, `${files}; chattr +i frozen`);
          await createClaim(node, `frozen-${driver}`, { driver });
          await makeTree(`squashed-${driver}`, files);
          await throughFuse(`squashed-${driver}`, refuseEveryChown);
          await createClaim(node, `squashed-${driver}`, { driver, directory: `/mnt/squashed-${driver}` });
          claims.push(`frozen-${driver}`, `squashed-${driver}`);
        }
        const pod = await Pod.create(node, "hindered", { claims, script: "touch /frozen-proxied/dir/file" });

        expect(await pod.output()).toBe("exit 0");
        expect(await listing("frozen-proxied")).toBe(await listing("frozen-direct"));
        expect(await listing("squashed-proxied")).toBe(await listing("squashed-direct"));
        const metrics = await node.askDaemon("/metrics");
        expect(metricValue(metrics, "volready_csi_publishes_total", { outcome: "failed-continued" })).toBe(2);
        expect(
          await shell(`grep ${pod.uid} /var/log/volready.log | grep "starts anyway" | grep -c EPERM`),
        ).toBe("2");
      },
    );

    it("that is deleted during a long walk stops it, and its volume is unmounted", async ({ expect }) => {
      // No number of threads shortens a chain of directories, so this walk would take a quarter of an hour.
      await faultyClaim("doomed", `mkdir -p ${"d/".repeat(600)}`, "delay 300000");
      const pod = await Pod.create(node, "doomed", { claims: ["doomed"] });
      await pod.untilEvent(/Aborted.*still preparing the volume.*: \d+ entries scanned/);
      await pod.delete();
      await pod.gone();
      expect(await jobsOf(pod)).toMatchObject([{ state: "cancelled" }]);
      expect(await pod.mounts()).toEqual([]);
    });
  });

  itUnderStress(
    "a daemon killed during walks leaves no stuck pod and no leaked mount",
    async ({ expect }) => {
      const names = ["kept", "dropped"];
      const controls = await Promise.all(
        names.map((name) => faultyClaim(name, "touch {1..100}", hangAfterTwentyChowns)),
      );
      const security = { fsGroupChangePolicy: "OnRootMismatch" };
      const [kept, dropped] = await Promise.all(
        names.map((name) => Pod.create(node, name, { claims: [name], security })),
      );
      for (const send of controls)
        await eventually("the walk is half done", async () => (await send("stats")).hanging > 0);

      await node.killDaemon();
      await Promise.all(controls.map((send) => send("clear")));
      // kubelet's retries while the daemon is away must not make it forget the mount.
      await dropped.untilEvent(/connection refused/);
      expect(await dropped.mounts()).toHaveLength(1);
      await dropped.delete();
      await node.startDaemon();
      await favourDaemon();

      await kept.running();
      expect(await shell("find /data/kept ! -gid 2000 -o ! -perm -660")).toBe("");
      await dropped.gone();
      expect(await dropped.mounts()).toEqual([]);
    },
  );

  it("a daemon that may no longer read pods stands aside, and serves again once it may", async ({
    expect,
  }) => {
    const admin = new KubeConfig();
    admin.loadFromFile(node.api.adminKubeconfig);
    const rbac = admin.makeApiClient(RbacAuthorizationV1Api);
    const [name, namespace] = ["volready", "default"];
    const metadata = { name };
    const rules = [
      { apiGroups: [""], resources: ["pods"], verbs: ["get", "list", "watch"] },
      { apiGroups: [""], resources: ["persistentvolumeclaims"], verbs: ["get"] },
    ];
    const roleRef = { apiGroup: "rbac.authorization.k8s.io", kind: "ClusterRole", name };
    const subjects = [{ kind: "ServiceAccount", name, namespace }];
    const bind = () => rbac.createClusterRoleBinding({ body: { metadata, roleRef, subjects } });
    await node.api.core.createNamespacedServiceAccount({ namespace, body: { metadata } });
    await rbac.createClusterRole({ body: { metadata, rules } });
    await bind();

    // The daemon gets an account of its own, so that kubelet keeps its permissions.
    const { status } = await node.api.core.createNamespacedServiceAccountToken({
      name,
      namespace,
      body: { spec: { audiences: [] } },
    });
    const kubeconfig = parse(node.api.kubeconfigOf(nodeName));
    kubeconfig.users[0].user = { token: status.token };
    writeFileSync(join(node.guest.share, "own.kubeconfig"), stringify(kubeconfig));
    const config = parse(readFileSync(join(node.guest.share, "volready.yaml"), "utf8"));
    config.kubernetes.kubeconfig = "/share/own.kubeconfig";
    writeFileSync(join(node.guest.share, "volready.yaml"), stringify(config));
    await node.askDaemon("/v1/reload -X POST");
    const untilServing = (value) =>
      eventually(
        `the gauge is ${value}`,
        async () => metricValue(await node.askDaemon("/metrics"), "volready_csi_serving") === value,
        { everyMs: 4000 },
      );
    const start = async (claim) => {
      await makeTree(claim, "touch file; chmod 600 file");
      await createClaim(node, claim);
      const pod = await Pod.create(node, claim, { claims: [claim], script: `stat -c %g:%a /${claim}/file` });
      expect(await pod.output()).toBe("2000:660\nexit 0");
      return jobsOf(pod);
    };

    await rbac.deleteClusterRoleBinding({ name });
    // A watch that is open outlives the binding, so the pod comes once the daemon has noticed.
    await eventually("it cannot read pods", async () =>
      (await shell("curl -s --unix-socket /run/volready/volready.sock http://localhost/readyz")).includes(
        "answered 403",
      ),
    );
    expect(await start("unbound")).toEqual([]);
    await untilServing(0);
    await bind();
    await untilServing(1);
    expect(await start("rebound")).toContainEqual(expect.objectContaining({ state: "done", changed: 2 }));
  });

  describe.concurrent("with a head start and mapped IDs", () => {
    beforeAll(async () => {
      await node.killDaemon();
      await node.startDaemon({
        backgroundAfterSeconds: 0.5,
        idmap: "group-and-owner",
        modes: "keep-private",
      });
      await favourDaemon();
    });

    /** As a pod of user 1000 and fsGroup 2000 leaves a volume. */
    const used = (script) => `chgrp 2000 .; chmod 2775 .; umask 002; ${script}; chown -R 1000 *`;
    /** This driver does not stage, so its target is mapped only where no second pod can come. */
    const forOnePod = { accessMode: "ReadWriteOncePod" } as const;
    const newcomer = { runAsUser: 1001, runAsGroup: 1001, fsGroup: 3000 };
    const sweepOf = async (pod) => (await jobsOf(pod)).at(-1);

    it("a restarted pod runs before its sweep ends", async ({ expect }) => {
      const hangOnOneChmod = "fault chmod -1 0 -1 old/narrow";
      const tree = used("mkdir old; touch old/narrow; chmod 644 old/narrow");
      const send = await faultyClaim("restart", tree, hangOnOneChmod);
      const pod = await Pod.create(node, "restart", { claims: ["restart"], script: "ls /restart" });
      expect(await pod.output()).toBe("old\nexit 0");
      expect(await sweepOf(pod)).toMatchObject({ state: "running" });
      await send("clear");
      await eventually("the sweep has ended", async () => (await sweepOf(pod)).state !== "running");
      expect(await sweepOf(pod)).toMatchObject({ state: "done", strategy: "swept" });
      expect(await listing("restart")).toContain("old/narrow f 664 1000:2000");
    });

    it("a clone under another fsGroup and user reads its 0600 files, and nothing is written", async ({
      expect,
    }) => {
      await makeTree("clone", used("mkdir -m 700 db; echo secret > db/key; chmod 600 db/key"));
      const before = await listing("clone");
      await createClaim(node, "clone", forOnePod);
      const script = "cat /clone/db/key; stat -c %a:%u:%g /clone/db/key";
      const pod = await Pod.create(node, "clone", { claims: ["clone"], security: newcomer, script });
      expect(await pod.output()).toBe("secret\n600:1001:3000\nexit 0");
      await eventually("the sweep has ended", async () => (await sweepOf(pod)).state === "done");
      expect(await listing("clone")).toBe(before);
      await pod.delete();
      await pod.gone();
      expect(await pod.mounts()).toEqual([]);
    });

    itUnderStress("two pods with two groups both write", async ({ expect }) => {
      // The files are root's, so only a pod's group lets it in.
      await makeTree("two", "touch from-old from-new; chmod 600 *");
      await createClaim(node, "two");
      const start = (name, script, security) => Pod.create(node, name, { claims: ["two"], security, script });
      const old = await start(
        "old",
        "until grep . /two/from-new; do sleep 5; done; echo old >> /two/from-old",
      );
      await old.running();
      const young = await start(
        "new",
        "echo new >> /two/from-new; until grep . /two/from-old; do sleep 5; done",
        newcomer,
      );
      expect([await old.output(), await young.output()]).toEqual(["new\nexit 0", "old\nexit 0"]);
    });

    itUnderStress("a subPath is mapped too", async ({ expect }) => {
      await makeTree("parts", used("mkdir -m 700 part; echo text > part/file; chmod 600 part/file"));
      await createClaim(node, "parts", forOnePod);
      const script = "cat /parts/file; touch /parts/new; stat -c %u:%g /parts/new";
      const pod = await Pod.create(node, "parts", {
        claims: ["parts"],
        security: newcomer,
        subPath: "part",
        script,
      });
      expect(await pod.output()).toBe("text\n1001:3000\nexit 0");
      expect(await listing("parts")).toContain("part/new f 644 1000:2000");
      await pod.delete();
      await pod.gone();
      expect(await pod.mounts()).toEqual([]);
    });

    itUnderStress(
      "a pod that is deleted during its sweep stops it, and leaves no mount",
      async ({ expect }) => {
        await faultyClaim("hasty", used(`mkdir -p ${"d/".repeat(600)}`), "delay 300000");
        const pod = await (await Pod.create(node, "hasty", { claims: ["hasty"] })).running();
        expect(await sweepOf(pod)).toMatchObject({ state: "running" });
        await pod.delete();
        await pod.gone();
        expect(await sweepOf(pod)).toMatchObject({ state: "cancelled" });
        expect(await pod.mounts()).toEqual([]);
      },
    );
  });
});
