// What the guard and `doctor` do for a daemon that is an NRI plugin.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { describe, it } from "vitest";
import { leaseMs } from "../../src/adapters/attach/driver-socket.ts";
import { runCli, startCli } from "../support/cli.ts";
import { describeWith, root, useScratch } from "../support/needs.ts";
import { until } from "../support/run.ts";
import { type Rig, startRig } from "./rig.ts";

describeWith([root], "beside an NRI plugin", () => {
  const scratch = useScratch();

  async function startGuard({ daemon }: Rig) {
    const guard = startCli(["guard", "--config", daemon.configFile]);
    scratch().defer(() => guard.child.kill("SIGKILL") && guard.finished);
    await until("the guard is ready", () => guard.output.stderr.includes('"msg":"ready"'));
    return guard;
  }

  describe.concurrent("the guard", () => {
    it("ends a frozen daemon, whose full socket would block the runtime", async ({ expect }) => {
      const rig = await startRig(scratch());
      const guard = await startGuard(rig);
      await until("the daemon has a pulse", () => existsSync(`${rig.daemon.socket}.pulse-v1`));
      process.kill(rig.daemon.pid, "SIGSTOP");
      const container = { name: "main", env: ["x".repeat(1 << 20)] };
      // The stand-in gives no code when the connection closes.
      expect(await rig.runtime.call("CreateContainer", { pod: { id: "large" }, container })).toEqual({});
      await until("it says so", () => guard.output.stderr.includes("killed a frozen daemon"));
    });

    it("spares a daemon that works, and a process that only has a dead one's PID", async ({ expect }) => {
      const [working, frozen] = await Promise.all([startRig(scratch()), startRig(scratch())]);
      const pulse = `${frozen.daemon.socket}.pulse-v1`;
      await until("the daemon has a pulse", () => existsSync(pulse) && readFileSync(pulse, "utf8"));
      process.kill(frozen.daemon.pid, "SIGSTOP");
      writeFileSync(pulse, `${frozen.daemon.pid} 1`);
      const guards = await Promise.all([working, frozen].map(startGuard));
      await sleep(leaseMs + 1500);
      process.kill(frozen.daemon.pid, "SIGCONT");
      for (const { daemon } of [working, frozen])
        expect((await daemon.call("GET", "/healthz")).status).toBe(200);
      expect(guards.map(({ output }) => output.stderr).join()).not.toContain("frozen");
    });
  });

  it("doctor names each class on which the settings can have no effect", async ({ expect }) => {
    const storageClasses = ["local-path", "declared", "seen", "driven"];
    const rig = await startRig(scratch(), { storageClasses });
    const annotations = { defaultVolumeType: "local" };
    rig.api.objects.set("/apis/storage.k8s.io/v1/storageclasses/declared", { metadata: { annotations } });
    rig.pod([
      rig.claim(),
      rig.claim({ storageClassName: "seen", hostPath: undefined, local: { path: rig.storage } }),
      rig.claim({ storageClassName: "driven", hostPath: undefined, csi: { driver: "disk" } }),
    ]);
    const { json } = await runCli(["doctor", "--json", "--config", rig.daemon.configFile]);
    expect(json.checks.filter(({ name }) => name === "class")).toMatchObject([
      { status: "warn", detail: expect.stringMatching(/"declared" makes local volumes.*no effect/) },
      { status: "warn", detail: expect.stringMatching(/"seen" makes local volumes/) },
      { status: "warn", detail: expect.stringMatching(/"driven" has a CSI driver/) },
    ]);
  });
});
