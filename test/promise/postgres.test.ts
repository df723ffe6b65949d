// Debian's PostgreSQL as a pod's process. It refuses a data directory that its group may write, or that another owns.
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { chmodSync } from "node:fs";
import { promisify } from "node:util";
import { beforeAll, expect, it } from "vitest";
import { mountDisk } from "../support/mounts.ts";
import { describeWith, disk, program, useScratch } from "../support/needs.ts";
import { markOf } from "../support/oracle.ts";
import { postgres, postgresCommand } from "../support/postgres.ts";
import { run, shell, until } from "../support/run.ts";
import type { PodSpec } from "./kubelet.ts";
import { type Node, startNode } from "./node.ts";

// initdb wants a user that the system knows by name, so the first pod is `nobody`.
const first: PodSpec = { user: 65534, fsGroup: 2000 };
const stranger: PodSpec = { user: 1001, fsGroup: 3000, policy: "OnRootMismatch" };

describeWith(
  [postgres, disk("xfs"), program("setpriv", "getfattr", "chattr", "openssl")],
  "PostgreSQL behind the proxy",
  () => {
    const scratch = useScratch();
    let filesystem: string;
    let keepsPrivate: Node;
    /** A volume with a database of one row, made by the first pod. */
    let original: string;

    const commandOf = (spec: PodSpec, name: string, ...args: string[]) => {
      const [command, ...rest] = postgresCommand(spec, name, ...args);
      return [command, rest, { cwd: "/", env: { PATH: process.env.PATH } }] as const;
    };

    /** Resolves once the server takes queries, and rejects with its log if it exits first. */
    async function serve(spec: PodSpec, target: string) {
      const sockets = scratch().dir();
      chmodSync(sockets, 0o777);
      const server = spawn(
        ...commandOf(spec, "postgres", "-D", `${target}/pgdata`, "-k", sockets, "-h", "", "-F"),
      );
      const exited = once(server, "close");
      let log = "";
      server.stderr.on("data", (text) => {
        log += text;
      });
      const stop = () => {
        server.kill("SIGINT");
        return exited;
      };
      scratch().defer(stop);
      await Promise.race([
        until(
          "the server is up",
          () => log.includes("ready to accept connections") || server.exitCode !== null,
        ),
        exited,
      ]);
      if (!log.includes("ready to accept connections")) throw new Error(`${await exited}: ${log}`);
      const query = async (sql: string) => {
        const psql = commandOf(spec, "psql", "-XAtq", "-h", sockets, "-U", "test", "-c", sql, "postgres");
        return (await promisify(execFile)(...psql)).stdout.trim();
      };
      return { query, stop };
    }

    const addRow = "insert into visits default values; checkpoint; select count(*) from visits";

    /** One pod's life: it starts the server, adds a row, and gives the count of rows. */
    async function visit(node: Node, volume: string, spec: PodSpec): Promise<string> {
      const pod = node.schedule(volume, spec);
      await pod.start();
      const server = await serve(spec, pod.target);
      const rows = await server.query(addRow).finally(server.stop);
      await node.untilIdle();
      await pod.stop();
      return rows;
    }

    function restored(): string {
      const copy = scratch().dir(filesystem);
      run("cp", "-a", `${original}/.`, copy);
      return copy;
    }

    beforeAll(async () => {
      filesystem = mountDisk(scratch(), "xfs");
      keepsPrivate = await startNode(scratch(), { modes: "keep-private" });
      original = scratch().dir(filesystem);
      const pod = keepsPrivate.schedule(original, first);
      await pod.start();
      await promisify(execFile)(
        ...commandOf(first, "initdb", "--no-sync", "-A", "trust", "-U", "test", `${pod.target}/pgdata`),
      );
      const server = await serve(first, pod.target);
      await server.query("create table visits (); insert into visits default values").finally(server.stop);
      await pod.stop();
    });

    it("makes a new database under keep-private, and restarts under each policy", async () => {
      const volume = restored();
      expect(await visit(keepsPrivate, volume, { ...first, policy: "OnRootMismatch" })).toBe("2");
      expect(await visit(keepsPrivate, volume, { ...first, policy: "Always" })).toBe("3");
      expect(await visit(keepsPrivate, volume, first)).toBe("4");
      expect(await visit(keepsPrivate, volume, { ...first, fsGroup: 3000, policy: "OnRootMismatch" })).toBe(
        "5",
      );
    });

    it("restarts under OnRootMismatch beside an immutable file, and is stopped by Always as under kubelet", async () => {
      const node = await startNode(scratch());
      const volume = restored();
      shell(volume, "touch frozen; chgrp 0 frozen; chattr +i frozen");
      await expect(visit(node, volume, { ...first, policy: "Always" })).rejects.toThrow(
        /invalid permissions/,
      );
      chmodSync(`${volume}/pgdata`, 0o700);
      expect(await visit(node, volume, { ...first, policy: "OnRootMismatch" })).toBe("2");
      expect(await visit(node, volume, { ...first, policy: "OnRootMismatch" })).toBe("3");
    });

    it("starts on a restore under another user with owner: pod, and not without", async () => {
      await expect(visit(keepsPrivate, restored(), stranger)).rejects.toThrow(
        /Permission denied|wrong ownership/,
      );
      const node = await startNode(scratch(), { modes: "keep-private", owner: "pod" });
      const volume = restored();
      expect(await visit(node, volume, stranger)).toBe("2");
      expect(shell(volume, "find pgdata -printf '%U:%G\\n' | sort -u")).toBe("1001:3000\n");
    });

    it("starts on a restore that root made, with owner: pod and keep-private", async () => {
      const node = await startNode(scratch(), { modes: "keep-private", owner: "pod" });
      const volume = restored();
      shell(volume, "chown -R 0:0 .");
      expect(await visit(node, volume, stranger)).toBe("2");
    });

    it("starts on a restore under another user with group-and-owner, and the IDs on disk stay", async () => {
      const node = await startNode(scratch(), { modes: "keep-private", idmap: "group-and-owner" });
      const volume = restored();
      expect(await visit(node, volume, stranger)).toBe("2");
      expect(await visit(node, volume, stranger)).toBe("3");
      expect(shell(volume, "find pgdata -printf '%U:%G\\n' | sort -u")).toBe("65534:2000\n");
      expect(await visit(node, volume, first)).toBe("4");
    });

    it.each(["keep-private", "kubelet"])(
      "runs during a sweep with the modes %s, and can start again after it",
      async (modes) => {
        const node = await startNode(
          scratch(),
          { modes, backgroundAfterSeconds: 0.05 },
          { maxCallsPerSecond: 500 },
        );
        const volume = restored();
        const pod = node.schedule(volume, first);
        await pod.start();
        // As the entry point of the official image does.
        if (modes === "kubelet") chmodSync(`${pod.target}/pgdata`, 0o700);

        // However slow the machine, the sweep must not end before the server is up.
        const { pid } = node.rig.daemon;
        process.kill(pid, "SIGSTOP");
        const server = await serve(first, pod.target).finally(() => process.kill(pid, "SIGCONT"));
        expect(markOf(volume)).toBeDefined();
        let rows = 1;
        do expect(await server.query(addRow)).toBe(`${++rows}`);
        while (!(await node.isIdle()));
        expect((await node.rig.jobs()).filter(({ path }) => path === pod.target)).toMatchObject([
          { state: "done", strategy: "swept" },
        ]);
        expect(await server.query(addRow)).toBe(`${++rows}`);
        await server.stop();

        const again = await serve(first, pod.target);
        expect(await again.query(addRow).finally(again.stop)).toBe(`${++rows}`);
        await pod.stop();
      },
    );
  },
);
