// A database's life on real kubelets, with a disk that moves between them. Each test starts where the last ended.
// Wherever volready runs, the pod has a new fsGroup, and kubelet's walk would leave PostgreSQL unable to start.
import { execFile, execFileSync } from "node:child_process";
import { chmodSync, chownSync, copyFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { build } from "esbuild";
import { beforeAll, beforeEach, expect, it, vi } from "vitest";
import { type ControlPlane, startControlPlane } from "../kubelet/control-plane.ts";
import { eventually, patienceMs } from "../kubelet/eventually.ts";
import { guestNeed, hostPrograms, kubernetesPrograms, TestNode } from "../kubelet/node.ts";
import { createClaim, Pod } from "../kubelet/workloads.ts";
import { chart, helm } from "../packages/helm.ts";
import { buildRelease, canPack } from "../packages/release.ts";
import { describeWith, program, root, useScratch } from "../support/needs.ts";
import { postgres, postgresCommand, postgresProgram } from "../support/postgres.ts";
import { run } from "../support/run.ts";
import { quietKubelet } from "./cluster.ts";
import { device, MovingDisk } from "./moving-disk.ts";

vi.setConfig({ testTimeout: 3 * patienceMs, hookTimeout: 3 * patienceMs });

const driver = "disk.csi.test";
const taint = "volready/not-ready";
// initdb wants a user that the system knows by name.
const user = 65534;

describeWith(
  [root, guestNeed, canPack, postgres, program(...hostPrograms, "umoci")],
  "a database on two nodes",
  () => {
    const scratch = useScratch();
    const nodes = new Map<string, TestNode>();
    let api: ControlPlane;
    let image: string;
    let disk: MovingDisk;
    let database: Pod;
    let [pods, rows, fsGroup] = [0, 0, 2000];

    async function kubectl(...args: string[]): Promise<string> {
      const flags = [`--kubeconfig=${api.adminKubeconfig}`, `--cache-dir=${api.adminKubeconfig}.cache`];
      return (
        await promisify(execFile)(join(await kubernetesPrograms(), "bin/kubectl"), [...flags, ...args])
      ).stdout.trim();
    }
    const shell = async (node: string, script: string) =>
      (await nodes.get(node).guest.output(script, { timeoutMs: patienceMs })).trim();

    function imageWithDatabase(): string {
      const [tree, file] = [scratch().dir(), join(scratch().dir(), "disk.img")];
      chownSync(tree, user, 0);
      chmodSync(tree, 0o755);
      const options = ["--no-sync", "--no-locale", "-A", "trust", "-U", "test", `${tree}/pgdata`];
      const [command, ...rest] = postgresCommand({ user, fsGroup: user }, "initdb", ...options);
      execFileSync(command, rest, { cwd: "/", env: { PATH: process.env.PATH } });
      run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", "-d", tree, file, "256M");
      return file;
    }

    /** A node that is to run volready registers with the taint. It has yet to get the image. */
    async function addNode(name: string, { withVolready = true } = {}): Promise<void> {
      const monitor = join(scratch().dir(), "qmp.sock");
      const flags = withVolready
        ? `--node-labels=volready=yes --register-with-taints=${taint}=true:NoSchedule`
        : "";
      const node = await TestNode.boot(
        scratch(),
        { kubeletFlags: `${quietKubelet} ${flags}`, joins: { api, name } },
        {
          qemuArgs: ["-qmp", `unix:${monitor},server=on,wait=off`],
          beforeJoining: "install -d -m 777 /run/postgresql",
        },
      );
      await build({
        entryPoints: [join(import.meta.dirname, "inside/disk-driver.ts")],
        outfile: join(node.guest.share, "disk-driver.cjs"),
        bundle: true,
        minifyWhitespace: true,
        platform: "node",
        logLevel: "error",
      });
      nodes.set(name, node);
      disk.monitors.set(name, monitor);
      await shell(
        name,
        `mkdir -p /var/lib/kubelet/plugins/${driver}
      until [ -d /sys/fs/cgroup/kubepods ]; do sleep 1; done
      # Or the pods together would get less of the CPU than each thread of kubelet.
      echo 400 > /sys/fs/cgroup/kubepods/cpu.weight`,
      );
      await eventually(
        `node ${name} is ready`,
        async () => !(await taintsOf(name)).includes("node.kubernetes.io/not-ready"),
      );
    }

    const taintsOf = async (name: string) =>
      ((await api.core.readNode({ name })).spec.taints ?? []).map(({ key }) => key);

    async function deliverImage(node: string): Promise<void> {
      copyFileSync(image, join(nodes.get(node).guest.share, "image.tar"));
      await shell(node, "/programs/bin/ctr -n k8s.io images import /share/image.tar");
    }

    /** The scheduler chooses its node. */
    async function createDatabase(): Promise<void> {
      const borrowed = { usr: "/usr", lib: "/usr/lib", lib64: "/usr/lib64", run: "/run/postgresql" };
      const options = ["-k", "/run", "-h", "", "-c", "shared_buffers=16MB", "-c", "autovacuum=off"];
      database = await Pod.create([...nodes.values()][0], `database-${++pods}`, {
        claims: [],
        security: { runAsUser: user, runAsGroup: user, fsGroup, fsGroupChangePolicy: "OnRootMismatch" },
        spec: {
          nodeName: undefined,
          terminationGracePeriodSeconds: 120,
          volumes: [
            { name: "data", persistentVolumeClaim: { claimName: "data" } },
            ...Object.entries(borrowed).map(([name, path]) => ({ name, hostPath: { path } })),
          ],
          containers: [
            {
              name: "main",
              image: "localhost/busybox:test",
              imagePullPolicy: "Never",
              command: [postgresProgram("postgres"), "-D", "/data/pgdata", ...options],
              resources: { requests: { cpu: "200m" } },
              volumeMounts: ["data", ...Object.keys(borrowed)].map((name) => ({
                name,
                mountPath: `/${name}`,
              })),
            },
          ],
        },
      });
    }

    const nodeOfDatabase = () => kubectl("get", "pod", database.name, "-o=jsonpath={.spec.nodeName}");

    /** It has every row that was ever committed, and commits one more. */
    async function expectDatabaseOn(node: string): Promise<void> {
      await eventually("the pod has started", async () => (await database.phase()) !== "Pending");
      expect([await nodeOfDatabase(), await database.phase()]).toEqual([node, "Running"]);
      const psql = `${postgresProgram("psql")} -XAtq -v ON_ERROR_STOP=1 -h /run/postgresql -U test postgres`;
      const found = await shell(
        node,
        `cd /var/lib/kubelet/pods/${database.uid}/volumes/*csi/data/mount
      stat -c %a pgdata; find pgdata -ignore_readdir_race ! -gid ${fsGroup} ! -gid ${user}; stat -c %g pgdata/PG_VERSION; cd /
      until ${psql} -c '' 2> /dev/null; do pgrep -x postgres > /dev/null; sleep 2; done
      ${psql} -c 'create table if not exists visits ()' -c 'select count(*) from visits' -c 'insert into visits default values'`,
      );
      expect(found.split("\n")).toEqual([expect.stringMatching(/^2?700$/), `${fsGroup}`, `${rows++}`]);
    }

    async function drain(node: string): Promise<void> {
      await kubectl("drain", node, "--force", "--ignore-daemonsets", "--delete-emptydir-data");
    }

    beforeAll(async () => {
      image = await buildRelease("image", scratch().dir());
      api = await startControlPlane(scratch(), await kubernetesPrograms(), { controllers: true });
      await api.ready;
      disk = new MovingDisk(scratch(), api.storage, imageWithDatabase());
      await kubectl("create", "-f", join(import.meta.dirname, "disk-driver.yaml"));
      const values = `drivers={${driver}},startupTaint=true,csi.modes=keep-private,hostNetwork=true,image.pullPolicy=Never`;
      await helm(
        "install",
        "volready",
        chart,
        "-n=kube-system",
        `--set=${values}`,
        "--set-string=nodeSelector.volready=yes",
        "--kubeconfig",
        api.adminKubeconfig,
      );
    });

    // Or each later test would wait its full time for what cannot come.
    let broken = false;
    beforeEach(({ onTestFailed }) => {
      if (broken) throw new Error("an earlier step failed");
      onTestFailed(async () => {
        broken = true;
        console.error(await kubectl("get", "events,pods,nodes,volumeattachments", "-A"), disk.failures);
        for (const { guest } of nodes.values())
          console.error(
            (await guest.run("tail -n 20 /var/log/*.log /var/log/pods/*/*/*.log | cut -c -400")).stdout,
          );
      });
    });

    it("waits on a new node until volready's image has come", async () => {
      await addNode("one");
      await createClaim(nodes.get("one"), "data", { volume: { csi: { driver, volumeHandle: device } } });
      await createDatabase();
      await database.untilEvent(/untolerated taint/);
      expect([await nodeOfDatabase(), await taintsOf("one")]).toEqual(["", [taint]]);
      await deliverImage("one");
      await expectDatabaseOn("one");
    });

    it("starts again after the driver's pod is replaced, whose sidecar never restarts", async () => {
      const registration = `stat -c %i.%W /var/lib/kubelet/plugins_registry/${driver}.sock`;
      const before = await shell("one", registration);
      await kubectl("delete", "pod", "--selector=app=disk-driver");
      await eventually(
        "the new driver has registered",
        async () => (await shell("one", registration)) !== before,
      );
      await database.delete();
      await database.gone();
      fsGroup++;
      await createDatabase();
      await expectDatabaseOn("one");
      expect(await kubectl("get", "pod", "--selector=app=disk-driver", "-o=jsonpath={..restartCount}")).toBe(
        "0 0",
      );
    });

    it("follows a drain to a second new node", async () => {
      await Promise.all([drain("one"), addNode("two")]);
      fsGroup++;
      await createDatabase();
      await deliverImage("two");
      await expectDatabaseOn("two");
    });

    it("comes back on the first node after a power cut on the second", async () => {
      await nodes.get("two").guest.kill();
      nodes.delete("two");
      disk.monitors.delete("two");
      await kubectl("taint", "node", "two", "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute");
      await kubectl("delete", "pod", database.name, "--force", "--ignore-not-found");
      await kubectl("uncordon", "one");
      fsGroup++;
      await createDatabase();
      await expectDatabaseOn("one");
    });

    it("moves to a node without volready, whose kubelet trusts the root, and back", async () => {
      await Promise.all([drain("one"), addNode("bare", { withVolready: false })]);
      await createDatabase();
      await expectDatabaseOn("bare");
      await drain("bare");
      await kubectl("uncordon", "one");
      fsGroup++;
      await createDatabase();
      await expectDatabaseOn("one");
      expect(disk.history.filter((node, at) => node !== disk.history[at - 1])).toEqual([
        "one",
        "two",
        "one",
        "bare",
        "one",
      ]);
    });
  },
);
