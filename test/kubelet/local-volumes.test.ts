// Volumes that have no CSI driver, under a real kubelet and a containerd with NRI. The claims are hostPath volumes
// on one XFS disk, as local-path-provisioner makes them. Only `npm run test:stress` has the database and the faults.
import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { BatchV1Api, KubeConfig } from "@kubernetes/client-node";
import { beforeAll, beforeEach, describe, it, vi } from "vitest";
import { metricValue } from "../support/daemon.ts";
import { describeWith, program, useScratch } from "../support/needs.ts";
import { shell as onHost, stress } from "../support/run.ts";
import { nodeName } from "./control-plane.ts";
import { eventually, patienceMs } from "./eventually.ts";
import { guestNeed, hostPrograms, TestNode } from "./node.ts";
import { createClaim, Pod } from "./workloads.ts";

vi.setConfig({ testTimeout: 2 * patienceMs, maxConcurrency: 6 });

const namespace = "default";
const versions = "/usr/lib/postgresql";
const postgresBin = (existsSync(versions) ? readdirSync(versions) : [])
  .map((version) => join(versions, version, "bin"))
  .findLast((directory) => existsSync(join(directory, "postgres")));
const postgres = () => (postgresBin ? undefined : "needs Debian's postgresql");

const config = {
  csi: undefined,
  kubeletDir: "/data/kubelet",
  allowedPaths: ["/data/kubelet/pods/*/volumes/*/*", "/data/claims/*"],
  nri: { storageClasses: ["local-path"], emptyDir: true, limit: "size" },
  quota: { scanIntervalSeconds: 2 },
};

describeWith([guestNeed, postgres, program(...hostPrograms, "setpriv")], "with NRI", () => {
  const scratch = useScratch();
  let node: TestNode;
  const shell = async (script) => (await node.guest.output(script, { timeoutMs: patienceMs })).trim();
  const metric = async (name, labels?) => metricValue(await node.askDaemon("/metrics"), name, labels);
  const connected = () => eventually("the plugin is connected", () => metric("volready_nri_connected"));
  const limitsOnDisk = () =>
    shell("xfs_quota -x -c 'report -pbnN' /data | awk '$4 > 0 {print $4}' | sort -n | xargs");

  beforeAll(async () => {
    // kubelet's own directory is on the disk too, so that emptyDirs can have a limit.
    node = await TestNode.boot(scratch(), {
      nri: true,
      controllers: true,
      kubeletFlags: "--root-dir /data/kubelet",
    });
    await shell("mkdir /data/claims");
    await startDaemon();
    await eventually("the default service account exists", () =>
      node.api.core.readNamespacedServiceAccount({ namespace, name: "default" }),
    );
  });

  beforeEach(({ onTestFailed }) => onTestFailed(async () => console.log(await node.logs())));

  async function startDaemon() {
    await node.startDaemon(undefined, config);
    // The daemon gives up on an API server that seems silent, and kubelet can starve it of the one emulated CPU.
    await shell("renice -n -20 -p $(ls /proc/$(cat /run/volready.pid)/task)");
    await connected();
  }

  /** The directory is root's alone, unless `script` changes that. */
  async function localClaim(name, size = "1Gi", script = ":") {
    await shell(`mkdir -m 755 /data/claims/${name}; cd /data/claims/${name}; ${script}`);
    const volume = { hostPath: { path: `/data/claims/${name}` }, csi: undefined };
    await createClaim(node, name, { storageClass: "local-path", size, volume });
  }

  /** A pod with more volumes than claims. Each of `mounts` is a path in the container, and a volume's source. */
  function podWith(name, { claims, script, security = {} }, mounts) {
    const more = Object.entries(mounts).map(([mountPath, source], at) => ({
      name: `more${at}`,
      mountPath,
      source,
    }));
    const all = [
      ...claims.map((claimName) => ({
        name: claimName,
        mountPath: `/${claimName}`,
        source: { persistentVolumeClaim: { claimName } },
      })),
      ...more,
    ];
    const container = {
      name: "main",
      image: "localhost/busybox:test",
      imagePullPolicy: "Never",
      command: ["sh", "-c", `(${script}) 2>&1; echo "exit $?"; exec sleep 9999`],
      volumeMounts: all.map(({ name, mountPath }) => ({ name, mountPath })),
    };
    const spec = { volumes: all.map(({ name, source }) => ({ name, ...source })), containers: [container] };
    return Pod.create(node, name, { claims, security, spec });
  }

  describe.concurrent("a pod that is not root", () => {
    it("is stopped at the size of its claim and of its emptyDir, until the claim is expanded", async ({
      expect,
    }) => {
      await localClaim("small", "4Mi");
      await localClaim("neighbour", "16Mi");
      // Given a path, BusyBox's df would report the first mount of the same device.
      const script = `for v in small scratch neighbour; do
          dd if=/dev/zero of=/$v/file bs=1M count=8 > /dev/null 2>&1 && echo written || echo stopped
          df -k | awk -v point=/$v '$NF == point {print $(NF - 4)}'
        done`;
      const scratchVolume = { "/scratch": { emptyDir: { sizeLimit: "2Mi" } } };
      const pod = await podWith("writer", { claims: ["small", "neighbour"], script }, scratchVolume);
      expect((await pod.output()).split("\n")).toEqual([
        ...["stopped", "4096"],
        ...["stopped", "2048"],
        ...["written", "16384"],
        "exit 0",
      ]);
      const names = { namespace, pod: "writer", persistentvolumeclaim: "small" };
      expect(await metric("volready_volume_limit_bytes", names)).toBe(4 << 20);

      const volume = await node.api.core.readPersistentVolume({ name: "small" });
      volume.spec.capacity.storage = "12Mi";
      await node.api.core.replacePersistentVolume({ name: "small", body: volume });
      await eventually(
        "the limit follows",
        async () => (await metric("volready_volume_limit_bytes", names)) === 12 << 20,
      );
      await shell("head -c 6M /dev/zero > /data/claims/small/more");

      await pod.delete();
      await pod.gone();
      const limits = async () => (await limitsOnDisk()).split(" ");
      await eventually("the emptyDir's limit is freed", async () => !(await limits()).includes("2048"));
      expect(await limits()).toEqual(expect.arrayContaining(["12288", "16384"]));
      await eventually(
        "the pod is in no series",
        async () => !(await node.askDaemon("/metrics")).includes(pod.uid),
      );
      await shell("rm -r /data/claims/small");
      await eventually("the claim's limit is freed", async () => !(await limits()).includes("12288"));
      expect(await shell("cat /etc/projects")).not.toContain("small");
    });

    it("is held during a long walk with its progress, which a Job that never restarts survives", async ({
      expect,
    }) => {
      await localClaim(
        "slow",
        "1Gi",
        `cd /; mkdir /data/backing; touch /data/backing/{1..100}; mkfifo /run/slow.control
         /share/faultfs /data/backing /data/claims/slow --control <> /run/slow.control > /run/slow.answers &
         echo 'fault chown -1 20 -1 *' > /run/slow.control; until [ -s /run/slow.answers ]; do sleep 0.5; done`,
      );
      const kubeconfig = new KubeConfig();
      kubeconfig.loadFromFile(node.api.adminKubeconfig);
      const batch = kubeconfig.makeApiClient(BatchV1Api);
      const container = {
        name: "main",
        image: "localhost/busybox:test",
        imagePullPolicy: "Never",
        command: ["sh", "-ec", "for file in /slow/*; do echo more >> $file; done"],
        volumeMounts: [{ name: "slow", mountPath: "/slow" }],
      };
      const spec = {
        nodeName,
        hostNetwork: true,
        dnsPolicy: "Default",
        restartPolicy: "Never",
        securityContext: { runAsUser: 1000, runAsGroup: 1000, fsGroup: 2000 },
        volumes: [{ name: "slow", persistentVolumeClaim: { claimName: "slow" } }],
        containers: [container],
      };
      const body = { metadata: { name: "job" }, spec: { backoffLimit: 0, template: { spec } } };
      await batch.createNamespacedJob({ namespace, body });
      await eventually("the pod's status tells the progress", async () => {
        const { items } = await node.api.core.listNamespacedPod({ namespace, labelSelector: "job-name=job" });
        return /still preparing .*claim slow: \d+ entries scanned/.test(JSON.stringify(items[0]?.status));
      });

      await shell("echo clear > /run/slow.control");
      const status = await eventually("the Job ends", async () => {
        const { status } = await batch.readNamespacedJob({ namespace, name: "job" });
        return (status.succeeded || status.failed) && status;
      });
      expect([status.succeeded, status.failed]).toEqual([1, undefined]);
    });

    if (!stress) return;

    it("runs PostgreSQL twice on a claim, with no init container", async ({ expect }) => {
      // An emulated initdb takes minutes, so the first pod unpacks one that was made here.
      const made = scratch().dir();
      onHost(
        made,
        `chown nobody .; setpriv --reuid 65534 --regid 65534 --clear-groups ${postgresBin}/initdb -N --no-locale --wal-segsize 1 -D pgdata
         tar -cf ${node.guest.share}/pgdata.tar --exclude 'base/[14]/*' pgdata; chmod 644 ${node.guest.share}/pgdata.tar`,
      );
      await localClaim("db");
      await shell("mkdir -m 755 /opt/seed; cp /share/pgdata.tar /opt/seed");
      const ofNode = {
        "/usr": "/usr",
        "/lib": "/usr/lib",
        "/lib64": "/usr/lib64",
        "/etc/passwd": "/etc/passwd",
        "/seed": "/opt/seed",
      };
      const mounts = Object.fromEntries(
        Object.entries(ofNode).map(([at, path]) => [at, { hostPath: { path } }]),
      );
      const run = async (name, before, sql) => {
        const script = `${before} && echo "${sql}" | ${postgresBin}/postgres --single -F -D /db/pgdata postgres`;
        const pod = await podWith(name, { claims: ["db"], script, security: { runAsUser: 65534 } }, mounts);
        const output = await pod.output();
        await pod.delete();
        await pod.gone();
        return output;
      };
      const unpack = "tar -C /db -xf /seed/pgdata.tar";
      expect(await run("first", unpack, "create table t as select 6 * 7 as answer")).toMatch(/exit 0$/);
      expect(await run("second", ":", "select answer from t")).toMatch(/answer = "42".*exit 0$/s);
      expect(await shell("stat -c '%a %g' /opt/seed")).toBe("755 0");
    });

    it("starts on a claim that is over its size, with an event", async ({ expect }) => {
      await localClaim("over", "1Mi", "head -c 3M /dev/zero > old");
      const pod = await Pod.create(node, "over", { claims: ["over"], script: "rm /over/old" });
      expect(await pod.output()).toBe("exit 0");
      await pod.untilEvent(/holds 3.0 MiB of 1.0 MiB/);
    });
  });

  if (!stress) return;

  it("starts pods while the daemon is frozen or dead, and takes them up without widening their files", async ({
    expect,
  }) => {
    const script = "mkdir -m 700 /away/private; touch /away/file";
    await localClaim("away", "1Gi", "chmod 777 .");
    await shell("kill -STOP $(cat /run/volready.pid)");
    expect(await (await Pod.create(node, "frozen", { claims: ["away"], script })).output()).toBe("exit 0");
    await node.killDaemon();
    expect(await (await Pod.create(node, "dead", { claims: ["away"] })).output()).toBe("exit 0");

    await startDaemon();
    await eventually(
      "the claim is prepared behind its pods",
      async () => (await shell("stat -c %g /data/claims/away")) === "2000",
    );
    expect(await shell("cd /data/claims/away; stat -c %a private file | xargs")).toBe("700 644");
    expect(await node.askDaemon("/metrics")).toMatch(/pod="(frozen|dead)",persistentvolumeclaim="away"/);
  });

  it("serves a pod after containerd has restarted", async ({ expect }) => {
    await localClaim("after");
    await shell(`old=$(cat /run/containerd.pid); kill $old; while grep -qs '^State:.[^Z]' /proc/$old/status; do sleep 0.5; done
      PATH=/containerd/bin:$PATH containerd -c /etc/containerd.toml &>> /var/log/containerd.log &
      until [ $(grep -c 'connected to the runtime' /var/log/volready.log) -ge 2 ]; do sleep 1; done`);
    const pod = await Pod.create(node, "after", { claims: ["after"], script: "touch /after/file" });
    expect(await pod.output()).toBe("exit 0");
  });
});
