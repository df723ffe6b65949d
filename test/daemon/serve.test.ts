import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { expect, it } from "vitest";
import { runCli } from "../support/cli.ts";
import { mountTmpfs } from "../support/mounts.ts";
import { describeWith, mounts, program, useScratch } from "../support/needs.ts";
import { notPreparedFor } from "../support/oracle.ts";
import { until } from "../support/run.ts";
import { daemonIn, smallTree } from "./setup.ts";

// Node cannot receive on a Unix datagram socket.
const notifyListener = `
import socket, sys
s = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
s.bind(sys.argv[1].replace("@", "\\0"))
print("bound", flush=True)
while True: print(s.recv(99).decode(), flush=True)`;

describeWith([mounts, program("python3")], "serve", () => {
  const scratch = useScratch();

  it("keeps its socket private, or to socketGroup", async () => {
    const alone = await daemonIn(scratch());
    expect(statSync(alone.socket).mode & 0o777).toBe(0o600);
    const shared = await daemonIn(scratch(), { socketGroup: "2000" });
    expect(statSync(shared.socket)).toMatchObject({ gid: 2000, mode: 0o140660 });
    await expect(daemonIn(scratch(), { socketGroup: "no-such-group" })).rejects.toThrow(
      /exited with 2.*socketGroup/s,
    );
  });

  it("replaces a stale socket, and removes its own at a clean stop", async () => {
    const home = scratch().dir();
    const killed = await daemonIn(scratch(), {}, { home });
    await killed.kill("SIGKILL");
    expect(existsSync(killed.socket)).toBe(true);
    const next = await daemonIn(scratch(), {}, { home });
    expect((await next.call("GET", "/healthz")).body.status).toBe("ok");
    expect((await next.stop()).code).toBe(0);
    expect(existsSync(next.socket)).toBe(false);
  });

  it("lets exactly one of two daemons have a socket or a state directory", async () => {
    const socket = join(scratch().dir(), "s.sock");
    const race = await Promise.allSettled([1, 2].map(() => daemonIn(scratch(), { socket })));
    const [winner] = race.flatMap((entry) => (entry.status === "fulfilled" ? entry.value : []));
    expect(race.flatMap((entry) => (entry.status === "rejected" ? entry.reason.message : []))).toEqual([
      expect.stringMatching(/exited with 75.*already running/s),
    ]);
    await expect(daemonIn(scratch(), { stateDir: winner.stateDir })).rejects.toThrow(
      "already uses the state",
    );
    expect((await winner.call("GET", "/healthz")).status).toBe(200);
  });

  it("leaves alone a file, or another program's socket, at its path", async () => {
    const [file, socket] = [join(scratch().dir(), "file"), join(scratch().dir(), "other.sock")];
    writeFileSync(file, "precious");
    await expect(daemonIn(scratch(), { socket: file })).rejects.toThrow("is no socket");
    expect(readFileSync(file, "utf8")).toBe("precious");

    const other = createServer().listen(socket);
    scratch().defer(() => other.close());
    await expect(daemonIn(scratch(), { socket })).rejects.toThrow("already running");
  });

  it("refuses a bad config or a taken metrics port with exit 2", async () => {
    await expect(daemonIn(scratch(), { sockett: 1 })).rejects.toThrow(/exited with 2.*line \d: sockett/s);
    const first = await daemonIn(scratch(), { metrics: { listen: "127.0.0.1:0" } });
    const again = daemonIn(scratch(), { metrics: { listen: first.metricsAddress } });
    await expect(again).rejects.toThrow(/exited with 2.*metrics.listen.*EADDRINUSE/s);
  });

  it("lets flags and variables override the config", async () => {
    const config = join(scratch().dir(), "config.yaml");
    writeFileSync(config, "socket: /a.sock\nstateDir: /a\nthreads: 2\nlogLevel: warn");
    const args = ["serve", "--check", "--config", config, "--socket", "/b.sock", "--threads", 3];
    const { json } = await runCli(args, { stateDir: "/b" });
    expect(json).toMatchObject({ socket: "/b.sock", stateDir: "/b", threads: 3, logLevel: "warn" });
  });

  it("opens no debugger on SIGUSR1", async () => {
    const daemon = await daemonIn(scratch(), {}, { env: { NODE_OPTIONS: "--inspect-port=0" } });
    process.kill(daemon.pid, "SIGUSR1");
    expect((await daemon.call("GET", "/healthz")).status).toBe(200);
    await daemon.stop();
    expect(daemon.stderr()).not.toContain("Debugger");
  });

  it("serves with a full state directory", async () => {
    const stateDir = mountTmpfs(scratch(), undefined, "nr_inodes=1");
    const daemon = await daemonIn(scratch(), { stateDir });
    const { path } = smallTree(scratch());
    expect((await daemon.call("POST", "/v1/prepare", { path, group: 2000 })).body.state).toBe("done");
    expect(notPreparedFor(path, 2000)).toEqual([]);
  });

  it.each(["named", "abstract"])(
    "tells systemd, on a %s socket, that it is ready, alive and stopping",
    async (kind) => {
      const address = `${kind === "abstract" ? "@" : ""}${scratch().dir()}/notify`;
      const listener = spawn("python3", ["-c", notifyListener, address]);
      scratch().defer(() => listener.kill());
      await once(listener.stdout, "data");
      let heard = "";
      listener.stdout.on("data", (text) => {
        heard += text;
      });

      const daemon = await daemonIn(
        scratch(),
        {},
        { env: { NOTIFY_SOCKET: address, WATCHDOG_USEC: "200000" } },
      );
      await until("the watchdog is fed twice", () => heard.includes("WATCHDOG=1\nWATCHDOG=1"));
      await daemon.stop();
      await until("it says that it stops", () => heard.includes("STOPPING=1"));
      expect(heard.trimStart()).toMatch(/^READY=1\n/);
    },
  );
});
