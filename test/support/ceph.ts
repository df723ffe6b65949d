// A real CephFS on loopback, from Debian's packages: one monitor, one OSD in memory and one metadata server.
import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { type AddressInfo, createServer } from "node:net";
import { join } from "node:path";
import { unmount } from "./mounts.ts";
import { run, until } from "./run.ts";
import type { Scratch } from "./scratch.ts";

export const cephPrograms: string[] = ["monmaptool", "ceph", "ceph-mon", "ceph-osd", "ceph-mds", "ceph-fuse"];

const configuration = (directory: string, fsid: string, monitor: string): string => `[global]
fsid = ${fsid}
mon host = ${monitor}
public addr = 127.0.0.1
cluster addr = 127.0.0.1
auth cluster required = none
auth service required = none
auth client required = none
ms mon client mode = crc
osd pool default size = 1
osd objectstore = memstore
memstore device bytes = 4294967296
osd crush chooseleaf type = 0
mon data avail crit = 1
run dir = ${directory}
crash dir = ${directory}
admin socket = ${directory}/$name.$pid.asok
log file = ${directory}/$name.log
mon cluster log file = ${directory}/cluster.log
mon data = ${directory}/mon
osd data = ${directory}/osd
mds data = ${directory}/mds
`;

async function freePort(): Promise<number> {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  await once(server.close(), "close");
  return port;
}

export interface CephMount {
  path: string;
  /** Returns once the client has sent all its changes, and has ended. */
  unmount(): Promise<void>;
}

export class Ceph {
  readonly #scratch: Scratch;
  readonly #flags: string[];

  private constructor(scratch: Scratch, configurationFile: string) {
    this.#scratch = scratch;
    this.#flags = ["--conf", configurationFile];
  }

  /** The servers end with the scratch. */
  static async start(scratch: Scratch): Promise<Ceph> {
    const directory = scratch.dir();
    const [file, map] = [join(directory, "ceph.conf"), join(directory, "monmap")];
    const [fsid, monitor] = [randomUUID(), `v2:127.0.0.1:${await freePort()}`];
    for (const name of ["mon", "osd", "mds"]) mkdirSync(join(directory, name));
    writeFileSync(file, configuration(directory, fsid, monitor));
    const ceph = new Ceph(scratch, file);

    run("monmaptool", "--create", "--addv", "a", `[${monitor}]`, "--fsid", fsid, map);
    run("ceph-mon", ...ceph.#flags, "-i", "a", "--mkfs", "--monmap", map);
    ceph.#spawn("ceph-mon", "-i", "a", "--public-addr", monitor);
    ceph.#command("osd create");
    run("ceph-osd", ...ceph.#flags, "-i", "0", "--mkfs");
    ceph.#spawn("ceph-osd", "-i", "0");
    ceph.#command("osd pool create meta 8");
    ceph.#command("osd pool create data 8");
    ceph.#command("fs new fs meta data");
    ceph.#spawn("ceph-mds", "-i", "a");
    await until("CephFS is active", () => ceph.#command("mds stat").includes("up:active"), 120_000);
    return ceph;
  }

  /** A client with empty caches of its own, as on another node. */
  async mount(): Promise<CephMount> {
    const path = this.#scratch.dir();
    const ended = this.#spawn("ceph-fuse", path);
    await until("ceph-fuse has mounted", () =>
      readFileSync("/proc/self/mountinfo", "utf8").includes(` ${path} `),
    );
    return {
      path,
      unmount: async () => {
        unmount(path);
        await ended;
      },
    };
  }

  /** Debian's own Python has the modules that the command needs, whichever comes first on the PATH. */
  #command(words: string): string {
    const patience = ["--connect-timeout", "120"];
    return run("/usr/bin/python3", "/usr/bin/ceph", ...this.#flags, ...patience, ...words.split(" "));
  }

  /** Resolves when the process has ended. */
  #spawn(program: string, ...args: string[]): Promise<unknown> {
    const child = spawn(program, [...this.#flags, "-f", ...args], { stdio: "ignore" });
    const ended = once(child, "exit");
    this.#scratch.defer(() => {
      child.kill("SIGKILL");
      return ended;
    });
    return ended;
  }
}
